/* The formulas of kernels/ufunc/pairs.h that float32 decides for most operands. Each computes an
 * estimate, marks the lanes where that might round the wrong way, and redoes those in float64.
 * `make exhaustive` checks every pair. */
#ifndef HALFOPS_KERNELS_UFUNC_PAIR_ESTIMATES_H
#define HALFOPS_KERNELS_UFUNC_PAIR_ESTIMATES_H

#include "core/elementary.h"
#include "kernels/ufunc/pair_arithmetic.h"

#define WIDE_PI 3.14159265358979323846f

HO_COLD vf wide_redo(double (*exact)(double, double), vf a, vf b, vf estimate, uint32_t lanes) {
    float operands[2][HO_LANES], results[HO_LANES];
    vf_store(operands[0], a);
    vf_store(operands[1], b);
    vf_store(results, estimate);
    for (int i = 0; i < HO_LANES; i++) {
        if (lanes >> i & 1) {
            results[i] = ho_f32_round_to_odd(exact(operands[0][i], operands[1][i]));
        }
    }
    return vf_load(results);
}

HO_INLINE vf wide_settle(double (*exact)(double, double), vf a, vf b, vf estimate, vm doubtful) {
    const uint32_t lanes = vm_bits(doubtful);
    return HO_UNLIKELY(lanes) ? wide_redo(exact, a, b, estimate, lanes) : estimate;
}

/* For integers under 2^22 in size. */
HO_INLINE vf wide_from_integer(vu n) {
    return vf_sub(vf_from_bits(vu_add(n, vf_bits(vf_set(0x1.8p23f)))), vf_set(0x1.8p23f));
}

/* Whether a value is within so many float32 ulps of the middle between two bfloat16 values. */
HO_INLINE vm wide_near_tie(vf value, vf ulps) {
    const vu offset = vu_sub(vu_and(vf_bits(value), vu_set(0xffff)), vu_set(0x8000));
    return vf_le(vf_abs(wide_from_integer(offset)), ulps);
}

HO_INLINE vm wide_sign_bit(vf a) { return vu_gt_signed(vu_set(0), vf_bits(a)); }
HO_INLINE vm wide_unordered(vf a, vf b) { return vm_or(vf_isnan(a), vf_isnan(b)); }

/* Division with remainder. */

/* fmod, whose C library version may take a step for each bit between the exponents. */
HO_COLD double exact_fmod(double a, double b) {
    if (!isfinite(a) || b == 0 || !(fabs(b) <= fabs(a))) {
        return isfinite(a) && fabs(a) < fabs(b) ? a : NAN;
    }
    const uint64_t a_bits = ho_f64_bits(fabs(a)), b_bits = ho_f64_bits(fabs(b));
    const uint64_t divisor = (b_bits >> 45 & 0x7f) | 0x80;
    uint64_t rest = (a_bits >> 45 & 0x7f) | 0x80;
    int64_t shift = (int64_t)(a_bits >> 52) - (int64_t)(b_bits >> 52);
    do {
        rest = (rest << ho_min(shift, 56)) % divisor;
        shift -= 56;
    } while (shift > 0);
    return copysign((double)rest * ho_f64_from_bits(((b_bits >> 52) - 7) << 52), a);
}

HO_COLD double exact_remainder(double a, double b) {
    const double rest = exact_fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

HO_COLD double exact_floor_divide(double a, double b) {
    if (isinf(a) && b != 0) {
        return NAN;
    }
    return isinf(b) && a != 0 && a / b == 0 && (a < 0) != (b < 0) ? -1 : floor(a / b);
}

typedef struct {
    vf quotient, rest; /* Of the magnitudes. */
    vm adjust;         /* The signs differ and something is left: flooring goes one further. */
    vm doubtful;
} wide_division;

/* A quotient of bfloat16 values is an integer or at least 2^-8 from one, so under 2^14 float32
 * floors it exactly. */
HO_INLINE wide_division wide_divide(vf a, vf b) {
    const vf dividend = vf_abs(a), divisor = vf_abs(b);
    wide_division d;
    d.quotient = wide_floor(vf_div(dividend, divisor));
    d.rest = vf_fma(vf_neg(d.quotient), divisor, dividend);
    d.adjust = vm_and(wide_sign_bit(vf_from_bits(vu_xor(vf_bits(a), vf_bits(b)))),
                      vf_lt(vf_set(0), d.rest));
    d.doubtful = vm_or(vf_le(vf_set(0x1p14f), d.quotient), vf_eq(divisor, vf_set(INFINITY)));
    return d;
}

HO_INLINE vf wide_fmod(vf a, vf b) {
    const wide_division d = wide_divide(a, b);
    return wide_settle(exact_fmod, a, b, wide_with_sign(d.rest, a), d.doubtful);
}

HO_INLINE vf wide_remainder(vf a, vf b) {
    const wide_division d = wide_divide(a, b);
    const vf rest = vf_select(d.adjust, vf_sub(vf_abs(b), d.rest), d.rest);
    return wide_settle(exact_remainder, a, b, wide_with_sign(rest, b), d.doubtful);
}

HO_INLINE vf wide_floor_divide(vf a, vf b) {
    const wide_division d = wide_divide(a, b);
    const vf quotient = vf_select(d.adjust, vf_add(d.quotient, vf_set(1)), d.quotient);
    const vf sign = vf_from_bits(vu_xor(vf_bits(a), vf_bits(b)));
    return wide_settle(exact_floor_divide, a, b, wide_with_sign(quotient, sign), d.doubtful);
}

PAIR_ROUNDED(fmod, wide_fmod, false, x[0], x[1])
PAIR_ROUNDED(remainder, wide_remainder, false, x[0], x[1])
PAIR_ROUNDED(floor_divide, wide_floor_divide, false, x[0], x[1])

HO_INLINE unsigned pair_divmod(const vu *x, vu *y) {
    return pair_floor_divide(x, y) | pair_remainder(x, y + 1);
}

/* hypot, within 2 ulps. */

HO_COLD double exact_hypot(double a, double b) { return sqrt(a * a + b * b); }

HO_INLINE vf wide_hypot(vf a, vf b) {
    const vf larger = vf_max(vf_abs(a), vf_abs(b));
    /* Powers of two that bring the larger operand near 1, and back. */
    const vu exponent = vu_and(vf_bits(vf_min(vf_max(larger, vf_set(0x1p-126f)), vf_set(0x1p126f))),
                               vu_set(0x7f800000));
    const vf scale = vf_from_bits(vu_sub(vu_set(254u << 23), exponent));
    const vf p = vf_mul(a, scale), q = vf_mul(b, scale);
    const vf length = vf_mul(vf_sqrt(vf_fma(p, p, vf_mul(q, q))), vf_from_bits(exponent));
    const vm infinite =
        vm_or(vf_eq(vf_abs(a), vf_set(INFINITY)), vf_eq(vf_abs(b), vf_set(INFINITY)));
    const vf estimate = vf_select(infinite, vf_set(INFINITY), length);
    return wide_settle(exact_hypot, a, b, estimate, wide_near_tie(estimate, vf_set(4)));
}

PAIR_ROUNDED(hypot, wide_hypot, true, x[0], x[1])

/* arctan2, within 8 ulps. */

/* A small angle is just under the quotient, which float64 cannot show when that is a tie. */
HO_COLD double exact_arctan2(double a, double b) {
    return b > 0 && fabs(a) < b * 0x1p-30 ? a / b * (1 - 0x1p-40) : atan2(a, b);
}

HO_INLINE vf wide_arctan2(vf a, vf b) {
    const vf low = vf_min(vf_abs(a), vf_abs(b)), high = vf_max(vf_abs(a), vf_abs(b));
    const vf on_diagonal = vf_select(vf_eq(high, vf_set(0)), vf_set(0), vf_set(1));
    const vf ratio = vf_select(vf_eq(low, high), on_diagonal, vf_div(low, high));
    /* Past tan(pi/8), turn by pi/4. Then the Taylor series to t^15 is within 2^-24. */
    const vm turn = vf_lt(vf_set(0.41421356f), ratio);
    const vf t = vf_select(turn, vf_div(vf_sub(ratio, vf_set(1)), vf_add(ratio, vf_set(1))), ratio);
    const vf square = vf_mul(t, t);
    vf series = vf_set(-1.0f / 15);
    HO_UNROLL
    for (int k = 13; k >= 3; k -= 2) {
        series = vf_horner(series, square, (k % 4 == 1 ? 1.0f : -1.0f) / (float)k);
    }
    vf angle = vf_add(vf_fma(vf_mul(series, square), t, t),
                      vf_select(turn, vf_set(WIDE_PI / 4), vf_set(0)));
    angle = vf_select(vf_lt(vf_abs(b), vf_abs(a)), vf_sub(vf_set(WIDE_PI / 2), angle), angle);
    angle = vf_select(wide_sign_bit(b), vf_sub(vf_set(WIDE_PI), angle), angle);
    /* A subnormal angle is never exact, and the last bit says so. */
    const vm subnormal = vm_and(vf_lt(vf_set(0), angle), vf_le(angle, vf_set(0x1p-126f)));
    const vu under = vu_or(vu_sub(vf_bits(angle), vu_set(1)), vu_set(1));
    angle = vf_select(subnormal, vf_from_bits(under), angle);
    const vf estimate = vf_select(wide_unordered(a, b), vf_set(NAN), wide_with_sign(angle, a));
    return wide_settle(exact_arctan2, a, b, estimate, wide_near_tie(estimate, vf_set(16)));
}

PAIR_ROUNDED(arctan2, wide_arctan2, true, x[0], x[1])

/* power, as 2^(b log2 |a|). */

/* For a magnitude that is not NaN. The relative error is under 2^-22. */
HO_INLINE vf wide_log2(vf magnitude) {
    const vm subnormal = vf_lt(magnitude, vf_set(0x1p-126f));
    const vu bits = vf_bits(vf_select(subnormal, vf_mul(magnitude, vf_set(0x1p24f)), magnitude));
    /* The fraction is from sqrt(1/2) to sqrt(2), and its logarithm is 2 atanh(s). */
    const vu exponent = vu_shr_signed(vu_sub(bits, vu_set(0x3f3504f3)), 23);
    const vf fraction = vf_from_bits(vu_sub(bits, vu_shl(exponent, 23)));
    const vf s = vf_div(vf_sub(fraction, vf_set(1)), vf_add(fraction, vf_set(1)));
    vf series = vf_set((float)(2 * HO_LOG2E / 9));
    HO_UNROLL
    for (int k = 7; k >= 1; k -= 2) {
        series = vf_horner(series, vf_mul(s, s), (float)(2 * HO_LOG2E / k));
    }
    const vf whole =
        vf_sub(wide_from_integer(exponent), vf_select(subnormal, vf_set(24), vf_set(0)));
    const vf finite =
        vf_select(vf_eq(magnitude, vf_set(0)), vf_set(-INFINITY), vf_fma(series, s, whole));
    return vf_select(vf_eq(magnitude, vf_set(INFINITY)), magnitude, finite);
}

HO_INLINE vf wide_power(vf a, vf b) {
    const vf product = vf_mul(b, wide_log2(vf_abs(a)));
    /* Zero times infinity comes from 0^0, inf^0 and 1^inf, which are all 1. */
    const vf exponent = vf_select(vf_isnan(product), vf_set(0), product);
    const vf size = vf_min(vf_abs(exponent), vf_set(160));
    /* A positive exponent is lowered by an even integer above it, which comes back as two factors.
     */
    const vf bounded = vf_min(vf_max(exponent, vf_set(-160)), vf_set(130));
    const vf shifted = vf_fma(vf_max(bounded, vf_set(-1)), vf_set(0.5f), vf_set(0x1.8p23f + 128));
    const vf lift = vf_sub(shifted, vf_set(0x1.8p23f + 127));
    const vf factor = vf_from_bits(vu_shl(vf_bits(shifted), 23));
    const vf lowered = vf_exp2_nonpositive(vf_fma(lift, vf_set(-2), bounded));
    const vf magnitude = vf_mul(vf_mul(lowered, factor), factor);

    const vf half = vf_mul(vf_abs(b), vf_set(0.5f));
    const vf parity = vf_sub(half, wide_floor(half)); /* NaN for infinity, which counts as even. */
    const vm fractional = vf_lt(wide_floor(vf_abs(b)), vf_abs(b));
    const vm negative = vm_and(vf_lt(a, vf_set(0)), vf_lt(vf_set(-INFINITY), a));
    vf estimate = vf_select(vf_eq(parity, vf_set(0.5f)), wide_with_sign(magnitude, a), magnitude);
    estimate =
        vf_select(vm_or(vm_and(negative, fractional), wide_unordered(a, b)), vf_set(NAN), estimate);
    estimate = vf_select(vm_or(vf_eq(a, vf_set(1)), vf_eq(b, vf_set(0))), vf_set(1), estimate);

    /* The exponent's relative error of 5 * 2^-24 becomes 3.5 ulps for each unit of its size. Only
     * float64 can tell whether a subnormal result is exact. */
    const vm subnormal = vm_and(vf_lt(vf_set(0x1p-135f), vf_abs(estimate)),
                                vf_lt(vf_abs(estimate), vf_set(0x1.01p-126f)));
    const vm near_tie = wide_near_tie(estimate, vf_fma(size, vf_set(4), vf_set(8)));
    return wide_settle(pow, a, b, estimate, vm_or(near_tie, subnormal));
}

PAIR_ROUNDED(power, wide_power, true, x[0], x[1])

#endif
