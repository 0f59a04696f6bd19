/* The partial result of a reduction: how two merge, and how one becomes the result. Blocks of
 * elements are folded in float32; from there on all is double, where nothing made of float32 values
 * can overflow or underflow. */
#ifndef HALFOPS_CORE_REDUCTION_H
#define HALFOPS_CORE_REDUCTION_H

#include "core/formats.h"

/* What is accumulated. */
typedef enum {
    HO_SUM,
    HO_SQUARE_SUM,
    HO_VARIANCE,
    HO_LOGSUMEXP,
    HO_MOMENTS, /* This and the next are for the row functions alone. */
    HO_EXPONENTIALS,
    HO_EXTREME,
    HO_ARG_EXTREME
} ho_accumulation;

/* What is done to each element first. HO_SUM takes the first two. The extremes find a maximum, so
 * HO_NEGATED makes them find a minimum. */
typedef enum { HO_PLAIN, HO_MAGNITUDE, HO_NEGATED } ho_preparation;

typedef struct {
    ho_accumulation accumulation;
    ho_preparation preparation;
    ho_format in, out;
    bool root;      /* The result is a square root. */
    double divisor; /* of a sum or a variance */
} ho_reduction;

typedef struct {
    double sum; /* of values, squares, squared deviations from `center`, or exp(x - center) */
    /* The mean for HO_VARIANCE. For HO_MOMENTS, which is otherwise the same, the sum of the
     * elements: merging keeps that exact, as it cannot keep a mean. For the rest, the maximum. */
    double center;
    /* Of elements for those two; of terms of 1 that the sum leaves out for HO_EXPONENTIALS; the
     * index for HO_ARG_EXTREME. */
    int64_t count;
    int32_t key; /* of the extreme */
} ho_partial;

/* An accumulation uses either the sum or the key. */
HO_INLINE bool ho_uses_sum(ho_accumulation a) { return a < HO_EXTREME; }
HO_INLINE bool ho_uses_center(ho_accumulation a) {
    return a >= HO_VARIANCE && a <= HO_EXPONENTIALS;
}
HO_INLINE bool ho_uses_count(ho_accumulation a) {
    return a == HO_VARIANCE || a == HO_MOMENTS || a == HO_EXPONENTIALS || a == HO_ARG_EXTREME;
}

/* Keys are signed integers in the order of the floats: -inf at INT32_MIN, -0 below +0, and every
 * NaN above +inf, because the negative ones wrap around. Where an index is kept, all NaNs must
 * tie, and are clamped to HO_KEY_NAN. */
enum { HO_KEY_OFFSET = 0x7fffff, HO_KEY_NAN = 0x7f800001 - HO_KEY_OFFSET };

HO_INLINE int32_t ho_clamp_key(int32_t key) { return key < HO_KEY_NAN ? key : HO_KEY_NAN; }

HO_INLINE float ho_key_value(int32_t key) {
    const uint32_t ordered = (uint32_t)key + HO_KEY_OFFSET;
    const uint32_t bits = ordered ^ (0 - (ordered >> 31)) >> 1;
    return ho_f32_from_bits(key >= HO_KEY_NAN ? 0x7fc00000 : bits);
}

#if defined(HO_LANES)
HO_INLINE vu vf_key(ho_preparation preparation, vf x) {
    if (preparation == HO_MAGNITUDE) {
        return vu_sub(vf_bits(vf_abs(x)), vu_set(HO_KEY_OFFSET));
    }
    const vu ordered = vu_xor(vf_bits(x), vu_shr(vu_shr_signed(vf_bits(x), 31), 1));
    return preparation == HO_NEGATED ? vu_sub(vu_set(~(uint32_t)HO_KEY_OFFSET), ordered)
                                     : vu_sub(ordered, vu_set(HO_KEY_OFFSET));
}
#endif

/* The partial of no elements. */
HO_INLINE ho_partial ho_empty_partial(ho_accumulation accumulation) {
    const float center = accumulation == HO_LOGSUMEXP      ? -INFINITY
                         : accumulation == HO_EXPONENTIALS ? -FLT_MAX
                                                           : 0;
    const ho_partial empty = {0, center, accumulation == HO_ARG_EXTREME ? INT64_MAX : 0, INT32_MIN};
    return empty;
}

/* From the sum of squared deviations from `near`, the float32 nearest to the mean. No element is
 * nearer, so the subtraction cancels one bit at most. */
HO_INLINE ho_partial ho_variance_about(float near, double mean, double squares, int count) {
    const double sum = squares - count * (mean - near) * (mean - near);
    const ho_partial partial = {sum < 0 ? 0 : sum, mean, count, 0};
    return partial;
}

/* The pairwise update of Chan, Golub and LeVeque. */
HO_INLINE ho_partial ho_merge_variance(ho_partial a, ho_partial b) {
    if (a.count == 0 || b.count == 0) {
        return a.count == 0 ? b : a;
    }
    const double gap = b.center - a.center, share = (double)b.count / (double)(a.count + b.count);
    a.sum += b.sum + gap * gap * (double)a.count * share;
    a.center += gap * share;
    a.count += b.count;
    return a;
}

/* From the sums of the elements' distances from `origin`, and of their squares. The difference of
 * products is Kahan's, which loses nothing where it cancels. */
HO_INLINE ho_partial ho_moments_about(double origin, double sum, double squares, int64_t count) {
    const double n = (double)count, product = sum * sum;
    const double spread = (fma(n, squares, -product) - fma(sum, sum, -product)) / n;
    const ho_partial partial = {spread < 0 ? 0 : spread, fma(n, origin, sum), count, 0};
    return partial;
}

HO_INLINE ho_partial ho_merge_moments(ho_partial a, ho_partial b) {
    if (a.count == 0 || b.count == 0) {
        return a.count == 0 ? b : a;
    }
    const double total = a.center + b.center;
    a.center /= (double)a.count;
    b.center /= (double)b.count;
    a = ho_merge_variance(a, b);
    a.center = total;
    return a;
}

HO_INLINE ho_partial ho_merge_logsumexp(ho_partial a, ho_partial b) {
    const bool a_leads = a.center > b.center || a.center != a.center;
    ho_partial high = a_leads ? a : b;
    const ho_partial low = a_leads ? b : a;
    const double gap = low.center - high.center;
    /* Also false when a center is NaN or infinite: the higher is then the result. */
    if (gap > -745) {
        high.sum += gap == 0 ? low.sum : low.sum * exp(gap);
    }
    return high;
}

/* Here a center is never NaN or -inf, and a NaN spreads through the sum. */
HO_INLINE ho_partial ho_merge_exponentials(ho_partial a, ho_partial b) {
    ho_partial high = a.center > b.center ? a : b;
    const ho_partial low = a.center > b.center ? b : a;
    if (low.center == high.center) {
        high.sum += low.sum;
        high.count += low.count;
    } else {
        high.sum += (low.sum + (double)low.count) * exp(fmax(low.center - high.center, -700.0));
    }
    return high;
}

HO_INLINE ho_partial ho_merge(ho_accumulation accumulation, ho_partial a, ho_partial b) {
    switch (accumulation) {
    case HO_VARIANCE: return ho_merge_variance(a, b);
    case HO_MOMENTS: return ho_merge_moments(a, b);
    case HO_LOGSUMEXP: return ho_merge_logsumexp(a, b);
    case HO_EXPONENTIALS: return ho_merge_exponentials(a, b);
    case HO_EXTREME: a.key = a.key > b.key ? a.key : b.key; return a;
    case HO_ARG_EXTREME: return a.key > b.key || (a.key == b.key && a.count < b.count) ? a : b;
    case HO_SUM:
    case HO_SQUARE_SUM: a.sum += b.sum; return a;
    }
    HO_UNREACHABLE();
}

/* The result as a double. Not for HO_ARG_EXTREME, whose result is `count`. */
HO_INLINE double ho_result(ho_accumulation accumulation, ho_reduction how, ho_partial partial) {
    if (accumulation == HO_EXTREME) {
        const float value = ho_key_value(partial.key);
        return how.preparation == HO_NEGATED ? -value : value;
    }
    if (accumulation == HO_LOGSUMEXP) {
        return partial.center - partial.center == 0 ? partial.center + log(partial.sum)
                                                    : partial.center;
    }
    const double quotient = how.divisor == 1 ? partial.sum : partial.sum / how.divisor;
    return how.root ? sqrt(quotient) : quotient;
}

/* Rounds the result once and writes it. */
HO_INLINE void ho_finish(ho_accumulation accumulation, ho_reduction how, ho_partial partial,
                         void *to) {
    if (accumulation == HO_ARG_EXTREME) {
        HO_COPY_ELEMENT(int64_t, to, &partial.count);
    } else {
        ho_store_f64_as(how.out, to, ho_result(accumulation, how, partial));
    }
}

#endif
