/* logaddexp and logaddexp2: the larger operand plus a correction. Needs a lane vocabulary. */
#ifndef HALFOPS_CORE_LOGADDEXP_H
#define HALFOPS_CORE_LOGADDEXP_H

#include "core/elementary.h"

/* The result in float32. `doubtful` marks the lanes where rounding that to bfloat16 might not give
 * the exact result's rounding; ho_logaddexp_bf16 settles those. */
HO_INLINE vf vf_logaddexp(vf a, vf b, bool base2, vm *doubtful) {
    const vf gap = vf_neg(vf_abs(vf_sub(a, b)));
    const vf approximation =
        base2 ? vf_mul(vf_log1p_unit(vf_exp2_nonpositive(gap)), vf_set((float)HO_LOG2E))
              : vf_log1p_unit(vf_exp_nonpositive(gap));
    /* Equal infinities have no gap, and need this too. */
    const vf correction = vf_select(vf_eq(a, b), vf_set(base2 ? 1 : (float)HO_LN2), approximation);
    const vf result = vf_add(vf_max(a, b), correction);

    /* The correction's relative error is under 2^-21 from the polynomials, plus 2^-24 |gap| from
     * the subtraction. Doubling that covers the rounding of the last addition. */
    const vf error = vf_mul(correction, vf_fma(gap, vf_set(-0x1p-23f), vf_set(0x1p-20f)));
    const vf tie = vf_from_bits(vu_or(vu_and(vf_bits(result), vu_set(0xffff0000)), vu_set(0x8000)));
    *doubtful = vf_le(vf_abs(vf_sub(result, tie)), error);
    return result;
}

/* The correctly rounded result for finite bfloat16 operands, as a float32. `make exhaustive` shows
 * that float64 decides every pair. */
HO_COLD float ho_logaddexp_bf16(float a, float b, bool base2) {
    const double larger = a > b ? a : b, gap = -fabs((double)a - b);
    const double correction = !base2 ? log1p(exp(gap)) : a == b ? 1 : log1p(exp2(gap)) * HO_LOG2E;
    return ho_bf16_to_f32(ho_bf16_from_f64(larger + correction));
}

#endif
