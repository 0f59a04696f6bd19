/* The formulas of kernels/ufunc/pairs.h that need no arithmetic: they work on the 16-bit halves. A
 * mask has 0xffff or 0 in each half. */
#ifndef HALFOPS_KERNELS_UFUNC_PAIR_BITS_H
#define HALFOPS_KERNELS_UFUNC_PAIR_BITS_H

#include "core/base.h"

enum { PAIR_MIN_NORMAL = 0x80, PAIR_ONE = 0x3f80, PAIR_INFINITY = 0x7f80, PAIR_SIGN = 0x8000 };

HO_INLINE vu halves_not(vu mask) { return vu_xor(mask, vh_set(0xffff)); }
HO_INLINE vu halves_and_not(vu a, vu mask) { return vu_and(a, halves_not(mask)); }
HO_INLINE vu halves_select(vu mask, vu yes, vu no) {
    return vu_xor(no, vu_and(vu_xor(yes, no), mask));
}

HO_INLINE vu halves_magnitude(vu a) { return vu_and(a, vh_set(0x7fff)); }
/* The magnitude plus the smallest normal's bits, which makes infinities and NaNs negative. */
HO_INLINE vu halves_rotated(vu a) { return vh_add(halves_magnitude(a), vh_set(PAIR_MIN_NORMAL)); }
HO_INLINE vu halves_larger_magnitude(vu a, vu b) {
    return vh_max_signed(halves_magnitude(a), halves_magnitude(b));
}
HO_INLINE vu halves_signed(vu a) { return vh_gt_signed(vh_set(0), a); }
HO_INLINE vu halves_nonzero(vu a) { return vh_gt_signed(halves_magnitude(a), vh_set(0)); }
HO_INLINE vu halves_nan(vu a) { return vh_gt_signed(halves_magnitude(a), vh_set(PAIR_INFINITY)); }
HO_INLINE vu halves_finite(vu a) {
    return vh_gt_signed(vh_set(PAIR_INFINITY), halves_magnitude(a));
}
HO_INLINE vu halves_unordered(vu a, vu b) {
    return vh_gt_signed(halves_larger_magnitude(a, b), vh_set(PAIR_INFINITY));
}

/* Signed integers in the order of the values, with -0 below +0. */
HO_INLINE vu halves_rank(vu a) { return vu_xor(a, halves_magnitude(halves_signed(a))); }
HO_INLINE vu halves_above(vu a, vu b) { return vh_gt_signed(halves_rank(a), halves_rank(b)); }

/* The comparisons of IEEE 754, in which the zeros are equal and NaN is in no order. */
HO_INLINE vu halves_either_nonzero(vu a, vu b) { return halves_nonzero(vu_or(a, b)); }
HO_INLINE vu halves_greater(vu a, vu b) {
    return halves_and_not(vu_and(halves_above(a, b), halves_either_nonzero(a, b)),
                          halves_unordered(a, b));
}
HO_INLINE vu halves_not_greater(vu a, vu b) {
    return halves_not(
        vu_or(vu_and(halves_above(a, b), halves_either_nonzero(a, b)), halves_unordered(a, b)));
}
HO_INLINE vu halves_equal(vu a, vu b) {
    const vu differ = vu_or(vh_gt_signed(a, b), vh_gt_signed(b, a));
    return halves_not(vu_or(vu_and(differ, halves_either_nonzero(a, b)), halves_nan(a)));
}

/* a where `wins`, else b; but a NaN beats a number, or loses to it. */
HO_INLINE vu halves_pick_nan(vu wins, vu a, vu b) {
    return halves_select(vu_or(halves_and_not(wins, halves_nan(b)), halves_nan(a)), a, b);
}
HO_INLINE vu halves_pick_number(vu wins, vu a, vu b) {
    return halves_select(vu_or(halves_and_not(wins, halves_nan(a)), halves_nan(b)), a, b);
}
HO_INLINE vu halves_maximum(vu a, vu b) { return halves_pick_nan(halves_above(a, b), a, b); }
HO_INLINE vu halves_minimum(vu a, vu b) { return halves_pick_nan(halves_above(b, a), a, b); }

HO_INLINE vu halves_sign(vu a) {
    const vu unit = vu_or(vu_and(a, vh_set(PAIR_SIGN)), vh_set(PAIR_ONE));
    return halves_select(halves_nan(a), a, vu_and(unit, halves_nonzero(a)));
}

HO_INLINE vu halves_heaviside(vu a, vu at_zero) {
    const vu step = halves_and_not(vh_set(PAIR_ONE), halves_signed(a));
    return halves_select(halves_nan(a), a, halves_select(halves_nonzero(a), step, at_zero));
}

/* A formula with one output and no flags. */
#define PAIR_EXACT(name, expression)                                                               \
    HO_INLINE unsigned pair_##name(const vu *x, vu *y) {                                           \
        (void)x;                                                                                   \
        y[0] = (expression);                                                                       \
        return 0;                                                                                  \
    }

PAIR_EXACT(positive, x[0])
PAIR_EXACT(conjugate, x[0])
PAIR_EXACT(negative, vu_xor(x[0], vh_set(PAIR_SIGN)))
PAIR_EXACT(absolute, halves_magnitude(x[0]))
PAIR_EXACT(fabs, halves_magnitude(x[0]))
PAIR_EXACT(_ones_like, vh_set(PAIR_ONE))
PAIR_EXACT(sign, halves_sign(x[0]))
PAIR_EXACT(copysign, halves_select(vh_set(PAIR_SIGN), x[1], x[0]))
PAIR_EXACT(heaviside, halves_heaviside(x[0], x[1]))
PAIR_EXACT(maximum, halves_maximum(x[0], x[1]))
PAIR_EXACT(minimum, halves_minimum(x[0], x[1]))
PAIR_EXACT(fmax, halves_pick_number(halves_above(x[0], x[1]), x[0], x[1]))
PAIR_EXACT(fmin, halves_pick_number(halves_above(x[1], x[0]), x[0], x[1]))
PAIR_EXACT(clip, halves_minimum(halves_maximum(x[0], x[1]), x[2]))
PAIR_EXACT(equal, halves_equal(x[0], x[1]))
PAIR_EXACT(not_equal, halves_not(halves_equal(x[0], x[1])))
PAIR_EXACT(less, halves_greater(x[1], x[0]))
PAIR_EXACT(less_equal, halves_not_greater(x[0], x[1]))
PAIR_EXACT(greater, halves_greater(x[0], x[1]))
PAIR_EXACT(greater_equal, halves_not_greater(x[1], x[0]))
PAIR_EXACT(logical_and, vu_and(halves_nonzero(x[0]), halves_nonzero(x[1])))
PAIR_EXACT(logical_or, halves_either_nonzero(x[0], x[1]))
PAIR_EXACT(logical_xor, vu_xor(halves_nonzero(x[0]), halves_nonzero(x[1])))
PAIR_EXACT(logical_not, halves_not(halves_nonzero(x[0])))
PAIR_EXACT(signbit, halves_signed(x[0]))

HO_INLINE unsigned pair_nextafter(const vu *x, vu *y) {
    /* Zero starts with the sign of the target, and then moves outward like any other value. */
    const vu from = halves_select(halves_nonzero(x[0]), x[0], vu_and(x[1], vh_set(PAIR_SIGN)));
    const vu inward = vu_xor(halves_above(from, x[1]), halves_signed(from));
    const vu moved = vh_add(from, vu_or(inward, vh_set(1)));
    const vu stays = vu_or(halves_equal(x[0], x[1]), halves_nan(x[1]));
    y[0] = halves_select(halves_nan(x[0]), x[0], halves_select(stays, x[1], moved));
    const vu overflowed = halves_and_not(halves_finite(x[0]), vu_or(halves_finite(y[0]), stays));
    return vu_any(overflowed) ? HO_FP_OVERFLOW : 0;
}

#endif
