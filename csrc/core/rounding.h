/* Loading lanes of any input format as float32, and rounding them back. Needs a lane vocabulary. */
#ifndef HALFOPS_CORE_ROUNDING_H
#define HALFOPS_CORE_ROUNDING_H

#include "core/formats.h"

HO_INLINE vf vf_load_as(ho_format format, const void *from) {
    switch (format) {
    case HO_BF16: return vf_from_bits(vu_load_high(from));
    case HO_F16: return vf_load_f16(from);
    default: return vf_load(from);
    }
}

/* Adds an increment under 2^16 to the bits of x: the high halves are then x rounded to bfloat16.
 * A NaN is replaced, because the carry could turn it into a zero and truncation into infinity. */
HO_INLINE vu vf_carry_to_bf16(vf x, vu increment) {
    return vu_select(vf_isnan(x), vu_set(0x7fc00000), vu_add(vf_bits(x), increment));
}

/* The increment that rounds to nearest even. */
HO_INLINE vu vf_nearest_increment(vf x) {
    return vu_add(vu_and(vu_shr(vf_bits(x), 16), vu_set(1)), vu_set(0x7fff));
}

/* x rounded to the nearest bfloat16, in the high halves. The low halves are unspecified. */
HO_INLINE vu vf_nearest_bf16(vf x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    vu pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
    return pair;
#else
    return vf_carry_to_bf16(x, vf_nearest_increment(x));
#endif
}

/* Rounds to nearest even. */
HO_INLINE void vf_store_as(ho_format format, void *to, vf x) {
    switch (format) {
    case HO_BF16: vu_store_high(to, vf_nearest_bf16(x)); break;
    case HO_F16: vf_store_f16(to, x); break;
    default: vf_store(to, x);
    }
}

#endif
