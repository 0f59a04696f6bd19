/* Loading lanes of any wide format as float32, and rounding them back. Needs a lane vocabulary. */
#ifndef HALFOPS_CORE_ROUNDING_H
#define HALFOPS_CORE_ROUNDING_H

#include "core/formats.h"

HO_INLINE vf vf_load_as(ho_format format, const void *from) {
    switch (format) {
    case HO_BF16: return vf_from_bits(vu_load_high(from));
    case HO_F16: return vf_load_f16(from);
    case HO_F32:
        return vf_load(from);
    HO_NOT_WIDE:
        break;
    }
    HO_UNREACHABLE();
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
#if defined(HO_NATIVE_BF16)
    return native_nearest_bf16(x);
#else
    return vf_carry_to_bf16(x, vf_nearest_increment(x));
#endif
}

/* Stores what vf_round_nearest or vf_round_by gave. */
HO_INLINE void vf_store_rounded(ho_format format, void *to, vf x) {
    switch (format) {
    case HO_BF16: vu_store_high(to, vf_bits(x)); return;
    case HO_F16: vf_store_f16(to, x); return;
    case HO_F32:
        vf_store(to, x);
        return;
    HO_NOT_WIDE:
        break;
    }
    HO_UNREACHABLE();
}

/* The spacing of float16 at a magnitude under 2^16. */
HO_INLINE vf vf_f16_spacing(vf magnitude) {
    const vf binade = vf_from_bits(vu_and(vf_bits(magnitude), vu_set(0x7f800000)));
    return vf_mul(vf_max(binade, vf_set(0x1p-14f)), vf_set(0x1p-10f));
}

/* `magnitude` with the sign of x; but x itself if that is NaN or beyond float16's last binade. */
HO_INLINE vf vf_f16_assemble(vf x, vf magnitude) {
    const vu bits = vu_or(vf_bits(magnitude), vu_and(vf_bits(x), vu_set(0x80000000)));
    return vf_select(vf_lt(vf_abs(x), vf_set(0x1p16f)), vf_from_bits(bits), x);
}

HO_INLINE vf vf_nearest_f16(vf x) {
    const vf magnitude = vf_abs(x), shifter = vf_mul(vf_f16_spacing(magnitude), vf_set(0x1p23f));
    return vf_f16_assemble(x, vf_sub(vf_add(magnitude, shifter), shifter));
}

HO_INLINE vf vf_carry_to_f16(vf x, vu increment) {
    const vf magnitude = vf_abs(x), spacing = vf_f16_spacing(magnitude);
    const vf nearest = vf_abs(vf_nearest_f16(x));
    const vf inner = vf_select(vf_lt(magnitude, nearest), vf_sub(nearest, spacing), nearest);
    /* 65535 - increment as a float, from the low bits of 2^23. */
    const vf threshold =
        vf_sub(vf_from_bits(vu_xor(increment, vu_set(0x4b00ffff))), vf_set(0x1p23f));
    const vm away =
        vf_lt(vf_mul(threshold, spacing), vf_mul(vf_sub(magnitude, inner), vf_set(65535)));
    return vf_f16_assemble(x, vf_select(away, vf_add(inner, spacing), inner));
}

/* How many whole spacings of float16 there are in x, in the low bits. */
HO_INLINE vu vf_f16_units(vf x) {
    const vf inner = vf_abs(vf_carry_to_f16(x, vu_set(0)));
    return vf_bits(vf_add(inner, vf_mul(vf_f16_spacing(inner), vf_set(0x1p23f))));
}

/* Rounds away from zero if the dropped fraction of a unit, plus increment / 2^16, makes a whole
 * one. So 0 truncates, 0xffff rounds away, and a random increment rounds without bias. */
HO_INLINE vf vf_round_by(ho_format format, vf x, vu increment) {
    switch (format) {
    case HO_BF16: return vf_from_bits(vf_carry_to_bf16(x, increment));
    case HO_F16: return vf_carry_to_f16(x, increment);
    case HO_F32:
        return x;
    HO_NOT_WIDE:
        break;
    }
    HO_UNREACHABLE();
}

/* The store rounds to float16 by itself. */
HO_INLINE vf vf_round_nearest(ho_format format, vf x) {
    switch (format) {
    case HO_BF16: return vf_from_bits(vf_nearest_bf16(x));
    case HO_F16:
    case HO_F32:
        return x;
    HO_NOT_WIDE:
        break;
    }
    HO_UNREACHABLE();
}

/* Rounds to nearest even. */
HO_INLINE void vf_store_as(ho_format format, void *to, vf x) {
    vf_store_rounded(format, to, vf_round_nearest(format, x));
}

#endif
