/* Conversion between floating-point formats in every rounding mode. The formulas need
 * a lane vocabulary; the types do not. */
#ifndef HALFOPS_CORE_CAST_H
#define HALFOPS_CORE_CAST_H

#include "core/narrow.h"
#include "core/random.h"

typedef struct {
    ho_format from, to;
    ho_rounding rounding;
    bool flush; /* Subnormal inputs and results become zeros of their sign. */
    /* The CPU's kernel returns the exceptions that NumPy's casts to float16 raise: overflow, and
     * underflow when a value under the smallest normal one is changed. For HO_NEAREST, from or to
     * bfloat16 or a narrow format. A value that a narrow format has no code for is invalid. */
    bool reports;
    ho_random_key key;
    bool saturate; /* What would overflow, and infinity, become the largest finite value. */
} ho_cast;

#if defined(HO_LANES)
#include "core/rounding.h"

/* The float32 subnormals that a float64 becomes are normal where they came from. */
HO_INLINE vf vf_flush_subnormal(ho_format format, vf x) {
    const vf zero = vf_from_bits(vu_and(vf_bits(x), vu_set(0x80000000)));
    return vf_select(vf_lt(vf_abs(x), vf_set(ho_smallest_normal(format))), zero, x);
}

/* The increment of vf_round_by for a mode that is not to nearest. */
HO_INLINE vu vf_cast_increment(ho_cast cast, vf x, vu index) {
    const vu if_negative = vu_shr(vu_shr_signed(vf_bits(x), 31), 16);
    switch (cast.rounding) {
    case HO_UP: return vu_xor(if_negative, vu_set(0xffff));
    case HO_DOWN: return if_negative;
    case HO_STOCHASTIC: return vu_draw(vu_random_high(cast.key, index), HO_FIRST_DRAW);
    case HO_ODD: {
        const vu last = cast.to == HO_F16 ? vf_f16_units(x) : vu_shr(vf_bits(x), 16);
        return vu_shr(vu_sub(vu_and(last, vu_set(1)), vu_set(1)), 16);
    }
    case HO_NEAREST:
    case HO_NEAREST_AWAY:
    case HO_TOWARD_ZERO: break;
    }
    return vu_set(0);
}

/* Keeps NaN. */
HO_INLINE vf vf_clamp(vf x, float most) { return vf_min(vf_set(most), vf_max(vf_set(-most), x)); }

/* Casts values that are held in float32 to a wide format or float64. The result is for
 * vf_store_rounded, or for ho_finish_f64. */
HO_INLINE vf vf_cast(ho_cast cast, vf x, vu index) {
    if (cast.flush) {
        x = vf_flush_subnormal(cast.from, x);
    }
    if (cast.to == HO_F64) {
        return x;
    }
    if (cast.saturate) {
        x = vf_clamp(x, cast.to == HO_F16 ? 65504 : cast.to == HO_BF16 ? 0x1.fep127f : FLT_MAX);
    }
    if (cast.rounding == HO_NEAREST_AWAY && cast.to != HO_F32) {
        /* The last bit takes a tie outward, and takes nothing else across one. */
        const vf nudged = vf_from_bits(vu_or(vf_bits(x), vu_set(1)));
        x = vf_select(vf_isnan(nudged), x, nudged);
    }
    if (cast.rounding == HO_NEAREST || cast.rounding == HO_NEAREST_AWAY) {
        /* The store rounds to float16, but whether to flush depends on the rounded value. */
        x = cast.to == HO_F16 && cast.flush ? vf_nearest_f16(x) : vf_round_nearest(cast.to, x);
    } else {
        if (cast.to == HO_F16 && cast.rounding != HO_STOCHASTIC) {
            /* So that a large finite value can round down to the largest float16. */
            x = vf_select(vf_lt(vf_abs(x), vf_set(INFINITY)), vf_clamp(x, 65535), x);
        }
        x = vf_round_by(cast.to, x, vf_cast_increment(cast, x, index));
    }
    return cast.flush ? vf_flush_subnormal(cast.to, x) : x;
}

/* Rounds and flushes for a cast to a narrow format. The result is for vu_finish_narrow. */
HO_INLINE vu vu_cast_size(ho_cast cast, ho_narrow format, vf x, vu index) {
    const vu random = cast.rounding == HO_STOCHASTIC ? vu_random(cast.key, index) : index;
    const vu size = vu_round_narrow(format, x, cast.rounding, random);
    if (!cast.flush) {
        return size;
    }
    return vu_select(vu_gt_signed(vu_set(1u << 23 >> format.dropped), size), vu_set(0), size);
}

HO_INLINE double ho_flush_f64(ho_cast cast, double x) {
    return cast.flush && fabs(x) < 0x1p-1022 ? copysign(0.0, x) : x;
}

/* The last step of a cast to float64. */
HO_INLINE double ho_finish_f64(ho_cast cast, double x) {
    return cast.saturate && fabs(x) > DBL_MAX ? copysign(DBL_MAX, x) : ho_flush_f64(cast, x);
}

/* The first half of a cast from float64 to a narrower format; vf_cast is the second. */
HO_INLINE float ho_narrow_f64(ho_cast cast, double x, uint32_t index) {
    x = ho_flush_f64(cast, x);
    if (cast.rounding == HO_STOCHASTIC && fabs(x) >= 0x1p128) {
        return x > 0 ? INFINITY : -INFINITY;
    }
    if (cast.to != HO_F32 || cast.rounding == HO_ODD) {
        return ho_f32_round_to_odd(x);
    }
    const float nearest = (float)x;
    if (cast.rounding == HO_NEAREST || nearest == x || x != x) {
        return nearest;
    }
    const uint32_t inner = ho_f32_bits(nearest) - (fabs((double)nearest) > fabs(x));
    bool away = cast.rounding == (x > 0 ? HO_UP : HO_DOWN);
    if (cast.rounding == HO_STOCHASTIC || cast.rounding == HO_NEAREST_AWAY) {
        const double low = fabs((double)ho_f32_from_bits(inner));
        const double high = fmin(fabs((double)ho_f32_from_bits(inner + 1)), 0x1p128);
        const double draw = vu_first(vu_random(cast.key, vu_set(index))) * 0x1p-32;
        away = cast.rounding == HO_STOCHASTIC ? fabs(x) - low > draw * (high - low)
                                              : fabs(x) - low >= 0.5 * (high - low);
    }
    return ho_f32_from_bits(inner + away);
}
#endif

#endif
