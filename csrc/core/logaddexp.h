/* logaddexp and logaddexp2: the larger operand plus a correction. Needs a lane vocabulary. */
#ifndef HALFOPS_CORE_LOGADDEXP_H
#define HALFOPS_CORE_LOGADDEXP_H

#include "core/elementary.h"

/* The formula has three stages. Together they are too long a chain of dependent operations for a
 * CPU to overlap, so its kernel runs each over a block. */
HO_INLINE vf vf_logaddexp_term(vf a, vf b, bool base2) {
    const vf gap = vf_neg_abs(vf_sub(a, b));
    return base2 ? vf_exp2_nonpositive(gap) : vf_exp_nonpositive(gap);
}

HO_INLINE vf vf_logaddexp_correction(vf term, bool base2) {
    return base2 ? vf_mul(vf_log1p_unit(term), vf_set((float)HO_LOG2E)) : vf_log1p_unit(term);
}

/* The result in float32. `doubtful` marks the lanes where rounding that to bfloat16 might not give
 * the exact result's rounding, or where float16 might be off by more than 1 ulp; ho_logaddexp_wide
 * settles those. */
HO_INLINE vf vf_logaddexp_result(ho_format format, vf a, vf b, vf approximation, bool base2,
                                 vm *doubtful) {
    /* Equal infinities have no gap, and need this too. */
    const vf correction = vf_select(vf_eq(a, b), vf_set(base2 ? 1 : (float)HO_LN2), approximation);
    const vf result = vf_add(vf_max(a, b), correction);

    /* The correction's relative error is under 2^-21 from the polynomials, plus 2^-24 |a - b| from
     * the subtraction. Doubling that covers the rounding of the last addition. */
    const vf error =
        vf_mul(correction, vf_fma(vf_abs(vf_sub(a, b)), vf_set(0x1p-23f), vf_set(0x1p-20f)));
    const vf tie = vf_from_bits(vh_join_high(vu_set(0x80000000), vf_bits(result)));
    /* Half an ulp of float16 is at least 2^-12 of the value: only cancellation loses that much. */
    *doubtful = format == HO_F16 ? vf_lt(vf_mul(vf_abs(result), vf_set(0x1p-12f)), error)
                                 : vf_le(vf_abs(vf_sub(result, tie)), error);
    return result;
}

/* The result for finite operands, as a float32 that rounds to 16 bits as the float64 would.
 * `make exhaustive` shows that float64 decides every bfloat16 pair. */
HO_COLD float ho_logaddexp_wide(float a, float b, bool base2) {
    const double larger = a > b ? a : b, gap = -fabs((double)a - b);
    const double correction = !base2 ? log1p(exp(gap)) : a == b ? 1 : log1p(exp2(gap)) * HO_LOG2E;
    return ho_f32_round_to_odd(larger + correction);
}

#endif
