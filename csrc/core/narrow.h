/* Decoding and encoding the narrow formats, by one pair of formulas that a row of the table drives.
 * A code is in the low end of a word. The formulas need a lane vocabulary; the types do not. */
#ifndef HALFOPS_CORE_NARROW_H
#define HALFOPS_CORE_NARROW_H

#include "core/formats.h"

/* What the formulas need of a row. Make it once, outside a loop. */
typedef struct {
    ho_specials specials;
    int dropped;    /* how many fewer fraction bits it has than float32 */
    int sign_shift; /* from its sign to float32's */
    /* Codes. `sign` is 0 if there is none, and `nan` is `largest` if there is none. A magnitude
     * that overflows becomes `overflow`. */
    uint32_t sign, largest, overflow, nan;
    /* The bits of float32 values. A normal code, shifted by `dropped`, is `rebias` short of its. */
    uint32_t rebias, smallest_normal, largest_value;
} ho_narrow;

HO_INLINE ho_narrow ho_narrow_of(ho_format format) {
    const ho_format_info info = ho_info(format);
    const int width = info.exponent + info.fraction;
    ho_narrow narrow;
    narrow.specials = info.specials;
    narrow.dropped = 23 - info.fraction;
    narrow.sign_shift = 31 - width;
    narrow.sign = ho_has_sign(format) ? 1u << width : 0;
    narrow.largest = ho_largest_bits(format);
    narrow.overflow = narrow.largest + (info.specials != HO_NO_SPECIALS);
    narrow.nan = narrow.overflow | (info.specials == HO_IEEE_SPECIALS) << info.fraction >> 1;
    narrow.rebias = (uint32_t)(127 - info.bias) << 23;
    narrow.smallest_normal = narrow.rebias + (1u << 23);
    narrow.largest_value = (narrow.largest << narrow.dropped) + narrow.rebias;
    return narrow;
}

#if defined(HO_LANES)
/* The bits of 2^-127, which a format with neither sign nor zero has for its code 0. */
#define HO_SMALLEST_SCALE 0x00400000u

/* Exact. The bits of a code above the format's are ignored, up to the eighth; the rest are 0. */
HO_INLINE vf vf_decode_narrow(ho_narrow format, vu code) {
    const vu nan = vu_set(0x7fc00000);
    if (!format.sign) {
        const vu bits = vu_max_signed(vu_shl(code, 23), vu_set(HO_SMALLEST_SCALE));
        return vf_from_bits(vu_select(vu_eq(code, vu_set(format.nan)), nan, bits));
    }
    const vu size = vu_and(code, vu_set(format.sign - 1));
    const vf normal = vf_from_bits(vu_add(vu_shl(size, format.dropped), vu_set(format.rebias)));
    /* This is the smaller of the two just where the exponent's field is 0. */
    const vf subnormal =
        vf_add(normal, vf_sub(normal, vf_from_bits(vu_set(format.smallest_normal))));
    vu bits = vf_bits(vf_min(normal, subnormal));
    switch (format.specials) {
    case HO_IEEE_SPECIALS:
        bits = vu_select(vu_eq(size, vu_set(format.overflow)), vu_set(0x7f800000), bits);
        bits = vu_select(vu_gt_signed(size, vu_set(format.overflow)), nan, bits);
        break;
    case HO_NAN_IS_LAST: bits = vu_select(vu_eq(size, vu_set(format.nan)), nan, bits); break;
    case HO_NAN_IS_MINUS_ZERO: bits = vu_select(vu_eq(code, vu_set(format.nan)), nan, bits); break;
    case HO_NO_SPECIALS: break;
    }
    return vf_from_bits(vu_or(bits, vu_and(vu_shl(code, format.sign_shift), vu_set(0x80000000))));
}

/* The code of a magnitude, with the sign of x if the format has such a code. */
HO_INLINE vu vu_signed_code(ho_narrow format, vu size, vf x) {
    const vu code = vu_or(size, vu_and(vu_shr(vf_bits(x), format.sign_shift), vu_set(format.sign)));
    return format.specials == HO_NAN_IS_MINUS_ZERO ? vu_select(vu_eq(size, vu_set(0)), size, code)
                                                   : code;
}

/* vu_encode_narrow for HO_NEAREST with saturation, in half the instructions, where the format has a
 * sign and x is not NaN. `rounded` gets the result's magnitude. */
HO_INLINE vu vu_encode_nearest(ho_narrow format, vf x, vf *rounded) {
    const vu size = vu_min_signed(vf_bits(vf_abs(x)), vu_set(format.largest_value));
    const vu binade =
        vu_max_signed(vu_and(size, vu_set(0x7f800000)), vu_set(format.smallest_normal));
    /* The last place of this is the format's, so the sum's low bits count units. */
    const vu shifter = vu_add(binade, vu_set((uint32_t)format.dropped << 23));
    const vf sum = vf_add(vf_from_bits(size), vf_from_bits(shifter));
    const vu below = vu_shr(vu_sub(binade, vu_set(format.smallest_normal)), format.dropped);
    *rounded = vf_sub(sum, vf_from_bits(shifter));
    return vu_signed_code(format, vu_add(vu_sub(vf_bits(sum), shifter), below), x);
}

/* The code of |x| as a fixed-point number with `dropped` bits of fraction, rounded to odd. It goes
 * on past the largest code. */
HO_INLINE vu vu_narrow_position(ho_narrow format, vf x) {
    const vf size = vf_abs(x), smallest_normal = vf_from_bits(vu_set(format.smallest_normal));
    vu tiny;
    if (format.sign) {
        const vf sum = vf_add(size, smallest_normal), kept = vf_sub(sum, smallest_normal);
        tiny = vu_sub(vf_bits(sum), vf_bits(smallest_normal));
        tiny = vu_select(vf_lt(size, kept), vu_sub(tiny, vu_set(1)), tiny);
        tiny = vu_select(vf_eq(size, kept), tiny, vu_or(tiny, vu_set(1)));
    } else {
        tiny = vu_sub(vf_bits(size), vu_set(HO_SMALLEST_SCALE));
        tiny = vu_shl(vu_max_signed(tiny, vu_set(0)), 1);
    }
    return vu_select(vf_lt(size, smallest_normal), tiny,
                     vu_sub(vf_bits(size), vu_set(format.rebias)));
}

/* The rounded magnitude's code, which is over `largest` if it overflows. As in IEEE 754, a finite
 * value that is rounded toward zero does not, and nor does one that is rounded to odd. */
HO_INLINE vu vu_round_narrow(ho_narrow format, vf x, ho_rounding rounding, vu random) {
    const uint32_t unit = 1u << format.dropped;
    const vu position = vu_narrow_position(format, x), fraction = vu_set(unit - 1);
    const vu last = vu_and(vu_shr(position, format.dropped), vu_set(1));
    const vu if_negative = vu_shr_signed(vf_bits(x), 31), all = vu_set(~0u);
    vu increment = vu_set(0), may_overflow = all;
    switch (rounding) {
    case HO_NEAREST:
        /* With no fraction bits, both neighbours of a tie are odd. It goes up. */
        increment = vu_add(vu_set(unit / 2 - 1), format.sign ? last : vu_set(1));
        break;
    case HO_NEAREST_AWAY: increment = vu_set(unit / 2); break;
    case HO_STOCHASTIC: increment = vu_shr(random, 32 - format.dropped); break;
    case HO_TOWARD_ZERO: may_overflow = vu_set(0); break;
    case HO_ODD:
        may_overflow = vu_set(0);
        increment = vu_and(vu_sub(last, vu_set(1)), fraction);
        break;
    case HO_UP:
    case HO_DOWN:
        may_overflow = rounding == HO_UP ? vu_xor(if_negative, all) : if_negative;
        increment = vu_and(may_overflow, fraction);
    }
    const vu size = vu_shr(vu_add(position, increment), format.dropped);
    const vu limit = vu_sub(vu_set(format.largest), may_overflow);
    return vu_select(vf_lt(vf_abs(x), vf_set(INFINITY)), vu_min_signed(size, limit),
                     vu_set(format.largest + 1));
}

/* Where the format has no code for x: NaN if it has none, and zero or less if it has no sign. */
HO_INLINE vm vf_has_no_code(ho_narrow format, vf x) {
    const vu none = vu_set(0);
    return !format.sign                        ? vf_le(x, vf_set(0))
           : format.specials == HO_NO_SPECIALS ? vf_isnan(x)
                                               : vu_gt_signed(none, none);
}

/* The code of x, from what vu_round_narrow gave. */
HO_INLINE vu vu_finish_narrow(ho_narrow format, vf x, vu size, bool saturate) {
    size = vu_min_signed(size, vu_set(saturate ? format.largest : format.overflow));
    const vu code = vu_signed_code(format, vu_select(vf_isnan(x), vu_set(format.nan), size), x);
    return vu_select(vf_has_no_code(format, x), vu_set(format.nan), code);
}

/* Rounds once. `random` is 32 bits for each lane, and is read only for HO_STOCHASTIC. */
HO_INLINE vu vu_encode_narrow(ho_narrow format, vf x, ho_rounding rounding, bool saturate,
                              vu random) {
    return vu_finish_narrow(format, x, vu_round_narrow(format, x, rounding, random), saturate);
}
#endif

#endif
