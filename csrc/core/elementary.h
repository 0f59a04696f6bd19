/* exp, exp2 and log1p in float32, on the ranges that the kernels need. They use only correctly
 * rounded operations, so every CPU target and the GPU get the same bits. tools/fit_polynomials.py
 * makes the coefficients. Needs a lane vocabulary. */
#ifndef HALFOPS_CORE_ELEMENTARY_H
#define HALFOPS_CORE_ELEMENTARY_H

#include "core/formats.h"

#define HO_LN2 0.693147180559945309417
#define HO_LOG2E 1.442695040888963407360

/* An exponential is a polynomial times 2^n. The polynomial is scaled down by 2^64 and the power up,
 * so that both are normal numbers and a subnormal product is rounded once. Adding HO_EXP_SHIFTER
 * rounds to an integer n, and leaves the exponent field of 2^(n + 64) in the low bits. */
#define HO_EXP_SCALE 0x1p-64f
#define HO_EXP_SHIFTER (0x1.8p23f + 127 + 64)

HO_INLINE vf vf_horner(vf sum, vf x, float coefficient) {
    return vf_fma(sum, x, vf_set(coefficient));
}

HO_INLINE vf vf_exp_assemble(vf polynomial, vf shifted, vm vanishes) {
    const vf power = vf_from_bits(vu_shl(vf_bits(shifted), 23));
    return vf_select(vanishes, vf_set(0), vf_mul(polynomial, power));
}

/* e^x for x <= 0 or NaN, within about 1 ulp. */
HO_INLINE vf vf_exp_nonpositive(vf x) {
    const vf shifted = vf_fma(x, vf_set((float)HO_LOG2E), vf_set(HO_EXP_SHIFTER));
    const vf n = vf_sub(shifted, vf_set(HO_EXP_SHIFTER));
    const vf r =
        vf_fma(n, vf_set((float)((float)HO_LN2 - HO_LN2)), vf_fma(n, vf_set(-(float)HO_LN2), x));
    vf p = vf_set(0x1.6a5258p-10f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.12396ep-7f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.5558aap-5f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.555492p-3f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.fffffcp-2f * HO_EXP_SCALE);
    p = vf_horner(p, r, HO_EXP_SCALE);
    p = vf_horner(p, r, HO_EXP_SCALE);
    return vf_exp_assemble(p, shifted, vf_lt(x, vf_set(-104)));
}

/* e^x for x <= 0, as a term of a sum that is at least 1: within 3e-7 of its value, or under 2^-120.
 */
HO_INLINE vf vf_exp_term(vf x) {
    x = vf_max(x, vf_set(-84));
    const vf shifted = vf_fma(x, vf_set((float)HO_LOG2E), vf_set(0x1.8p23f));
    const vf r = vf_fma(vf_sub(shifted, vf_set(0x1.8p23f)), vf_set(-(float)HO_LN2), x);
    vf p = vf_set(0x1.0fa32cp-7f);
    p = vf_horner(p, r, 0x1.573a22p-5f);
    p = vf_horner(p, r, 0x1.555a7ap-3f);
    p = vf_horner(p, r, 0x1.fffdc6p-2f);
    p = vf_horner(p, r, 0x1.fffff6p-1f);
    p = vf_horner(p, r, 1);
    return vf_from_bits(vu_add(vf_bits(p), vu_shl(vf_bits(shifted), 23)));
}

/* 2^x for x <= 0 or NaN, within about 1 ulp. */
HO_INLINE vf vf_exp2_nonpositive(vf x) {
    const vf shifted = vf_add(x, vf_set(HO_EXP_SHIFTER));
    const vf r = vf_sub(x, vf_sub(shifted, vf_set(HO_EXP_SHIFTER)));
    vf p = vf_set(0x1.416b50p-13f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.5f082ep-10f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.3b2de0p-7f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.c6af7cp-5f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.ebfbdcp-3f * HO_EXP_SCALE);
    p = vf_horner(p, r, 0x1.62e430p-1f * HO_EXP_SCALE);
    p = vf_horner(p, r, HO_EXP_SCALE);
    return vf_exp_assemble(p, shifted, vf_lt(x, vf_set(-151)));
}

/* log(1 + x) for x from 0 to 1 or NaN, within about 1 ulp. */
HO_INLINE vf vf_log1p_unit(vf x) {
    vf p = vf_set(-0x1.af49cep-9f);
    p = vf_horner(p, x, 0x1.4917cep-6f);
    p = vf_horner(p, x, -0x1.d6b08cp-5f);
    p = vf_horner(p, x, 0x1.b4ae08p-4f);
    p = vf_horner(p, x, -0x1.3a435ep-3f);
    p = vf_horner(p, x, 0x1.934b54p-3f);
    p = vf_horner(p, x, -0x1.ff23e6p-3f);
    p = vf_horner(p, x, 0x1.554dd0p-2f);
    p = vf_horner(p, x, -0x1.ffffd2p-2f);
    return vf_fma(vf_mul(p, x), x, x);
}

/* log(1 + x) for a finite x >= 0 or NaN, within about 2 ulp. */
HO_INLINE vf vf_log1p(vf x) {
    const vu sum = vf_bits(vf_add(x, vf_set(1)));
    const vf mantissa = vf_from_bits(vu_or(vu_and(sum, vu_set(0x7fffff)), vu_set(0x3f800000)));
    const vf exponent =
        vf_sub(vf_from_bits(vu_or(vu_shr(sum, 23), vu_set(0x4b000000))), vf_set(0x1p23f + 127));
    const vm large = vf_le(vf_set(1), x);
    return vf_fma(vf_select(large, exponent, vf_set(0)), vf_set((float)HO_LN2),
                  vf_log1p_unit(vf_select(large, vf_sub(mantissa, vf_set(1)), x)));
}

#endif
