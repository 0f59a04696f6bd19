/* Conversion between floating-point formats in every rounding mode. The formulas need
 * a lane vocabulary; the types do not. */
#ifndef HALFOPS_CORE_CAST_H
#define HALFOPS_CORE_CAST_H

#include "core/formats.h"
#include "core/random.h"

typedef enum { HO_NEAREST, HO_TOWARD_ZERO, HO_UP, HO_DOWN, HO_STOCHASTIC } ho_rounding;

typedef struct {
    ho_format from, to;
    ho_rounding rounding;
    bool flush; /* Subnormal inputs and results become zeros of their sign. */
    /* The CPU's kernel returns the exceptions that NumPy's casts to float16 raise: overflow, and
     * underflow when a value under the smallest normal one is changed. For HO_NEAREST, from or to
     * bfloat16. */
    bool reports;
    ho_random_key key;
} ho_cast;

#if defined(HO_LANES)
#include "core/rounding.h"

/* The float32 subnormals that a float64 becomes are normal where they came from. */
HO_INLINE vf vf_flush_subnormal(ho_format format, vf x) {
    const vf zero = vf_from_bits(vu_and(vf_bits(x), vu_set(0x80000000)));
    return vf_select(vf_lt(vf_abs(x), vf_set(ho_smallest_normal(format))), zero, x);
}

/* The increment of vf_round_by for a mode other than HO_NEAREST. */
HO_INLINE vu vf_cast_increment(ho_cast cast, vf x, vu index) {
    const vu if_negative = vu_shr(vu_shr_signed(vf_bits(x), 31), 16);
    switch (cast.rounding) {
    case HO_UP: return vu_xor(if_negative, vu_set(0xffff));
    case HO_DOWN: return if_negative;
    case HO_STOCHASTIC: return vu_draw(vu_random_high(cast.key, index), HO_FIRST_DRAW);
    case HO_NEAREST:
    case HO_TOWARD_ZERO: break;
    }
    return vu_set(0);
}

/* Casts values that are held in float32. The result is for vf_store_rounded. */
HO_INLINE vf vf_cast(ho_cast cast, vf x, vu index) {
    if (cast.flush) {
        x = vf_flush_subnormal(cast.from, x);
    }
    if (cast.to == HO_F64) {
        return x;
    }
    if (cast.rounding == HO_NEAREST) {
        /* The store rounds to float16, but whether to flush depends on the rounded value. */
        x = cast.to == HO_F16 && cast.flush ? vf_nearest_f16(x) : vf_round_nearest(cast.to, x);
    } else {
        if (cast.to == HO_F16 && cast.rounding != HO_STOCHASTIC) {
            /* So that a large finite value can round down to the largest float16. */
            const vf clamped = vf_min(vf_max(x, vf_set(-65535)), vf_set(65535));
            x = vf_select(vf_lt(vf_abs(x), vf_set(INFINITY)), clamped, x);
        }
        x = vf_round_by(cast.to, x, vf_cast_increment(cast, x, index));
    }
    return cast.flush ? vf_flush_subnormal(cast.to, x) : x;
}

HO_INLINE double ho_flush_f64(ho_cast cast, double x) {
    return cast.flush && fabs(x) < 0x1p-1022 ? copysign(0.0, x) : x;
}

/* The first half of a cast from float64 to a narrower format; vf_cast is the second. */
HO_INLINE float ho_narrow_f64(ho_cast cast, double x, uint32_t index) {
    x = ho_flush_f64(cast, x);
    if (cast.rounding == HO_STOCHASTIC && fabs(x) >= 0x1p128) {
        return x > 0 ? INFINITY : -INFINITY;
    }
    if (cast.to != HO_F32) {
        return ho_f32_round_to_odd(x);
    }
    const float nearest = (float)x;
    if (cast.rounding == HO_NEAREST || nearest == x || x != x) {
        return nearest;
    }
    const uint32_t inner = ho_f32_bits(nearest) - (fabs((double)nearest) > fabs(x));
    bool away = cast.rounding == (x > 0 ? HO_UP : HO_DOWN);
    if (cast.rounding == HO_STOCHASTIC) {
        const double low = fabs((double)ho_f32_from_bits(inner));
        const double high = fmin(fabs((double)ho_f32_from_bits(inner + 1)), 0x1p128);
        const double draw = vu_first(vu_random(cast.key, vu_set(index))) * 0x1p-32;
        away = fabs(x) - low > draw * (high - low);
    }
    return ho_f32_from_bits(inner + away);
}
#endif

#endif
