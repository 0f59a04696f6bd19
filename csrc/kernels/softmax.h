/* softmax and log_softmax of a strip. An element of -inf, which is how a masked one arrives, gives
 * 0 or -inf whatever the others are. */
#ifndef HALFOPS_KERNELS_SOFTMAX_H
#define HALFOPS_KERNELS_SOFTMAX_H

#include "core/elementary.h"
#include "core/rounding.h"
#include "kernels/block.h"

enum { STRIP_VECTORS = HO_STRIP_WIDTH / HO_LANES };
/* A strip of up to this many steps keeps its exponentials, and a longer one computes them twice. */
enum { STRIP_KEPT = 256 };
/* Steps that are summed in float32 before the sum moves to a double. */
enum { STRIP_RUN = 64 };

/* Combines a strip's lanes by halving, and gives each the result. */
HO_INLINE void strip_join(vf lanes[STRIP_VECTORS], bool add) {
    HO_UNROLL
    for (int level = 1; HO_STRIP_WIDTH >> level; level++) {
        const int half = HO_STRIP_WIDTH >> level;
        for (int v = 0; v < ho_max(half / HO_LANES, 1); v++) {
            const vf other = half < HO_LANES ? vf_from_bits(vu_move_down(vf_bits(lanes[0]), half))
                                             : lanes[v + half / HO_LANES];
            lanes[v] = add ? vf_add(lanes[v], other) : vf_max(lanes[v], other);
        }
    }
    const vf joined = vf_from_bits(vu_set(vu_first(vf_bits(lanes[0]))));
    for (int v = 0; v < STRIP_VECTORS; v++) {
        lanes[v] = joined;
    }
}

HO_INLINE vf strip_load(ho_format format, const ho_strip *strip, int64_t step, int v) {
    return vf_load_as(format, strip->x + (step * HO_STRIP_WIDTH + (int64_t)v * HO_LANES) *
                                             ho_format_size(format));
}

/* A NaN is passed over here, and spreads through the sum. */
HO_INLINE void strip_maxima(ho_format format, const ho_strip *strip, vf maxima[STRIP_VECTORS]) {
    for (int v = 0; v < STRIP_VECTORS; v++) {
        maxima[v] = vf_set(-FLT_MAX);
    }
    for (int64_t step = 0; step < strip->steps; step++) {
        for (int v = 0; v < STRIP_VECTORS; v++) {
            maxima[v] = vf_max(strip_load(format, strip, step, v), maxima[v]);
        }
    }
    if (strip->joined) {
        strip_join(maxima, false);
    }
    /* The sign of a zero would depend on the order. */
    for (int v = 0; v < STRIP_VECTORS; v++) {
        maxima[v] = vf_add(maxima[v], vf_set(0));
    }
}

/* Adds each lane to its total, or all to the first. */
HO_INLINE void strip_flush(vf lanes[STRIP_VECTORS], bool joined, bool first, double *totals) {
    float values[HO_STRIP_WIDTH];
    if (joined) {
        strip_join(lanes, true);
    }
    for (int v = 0; v < STRIP_VECTORS; v++) {
        vf_store(values + (ptrdiff_t)v * HO_LANES, lanes[v]);
    }
    for (int lane = 0; lane < (joined ? 1 : HO_STRIP_WIDTH); lane++) {
        totals[lane] = first ? values[lane] : totals[lane] + values[lane];
    }
}

/* For the logarithm, terms of exactly 1 are counted apart, so that log1p sees the small ones whole.
 */
HO_INLINE void strip_sums(ho_format format, bool log, const ho_strip *strip,
                          const vf maxima[STRIP_VECTORS], float *kept, double *sums, double *ones) {
    for (int64_t start = 0; start < strip->steps; start += STRIP_RUN) {
        vf sum[STRIP_VECTORS], count[STRIP_VECTORS];
        for (int v = 0; v < STRIP_VECTORS; v++) {
            sum[v] = count[v] = vf_set(0);
        }
        for (int64_t step = start; step < ho_min(start + STRIP_RUN, strip->steps); step++) {
            HO_UNROLL_VECTORS
            for (int v = 0; v < STRIP_VECTORS; v++) {
                vf term = vf_exp_nonpositive(vf_sub(strip_load(format, strip, step, v), maxima[v]));
                if (log) {
                    const vf one = vf_select(vf_eq(term, vf_set(1)), term, vf_set(0));
                    count[v] = vf_add(count[v], one);
                    term = vf_sub(term, one);
                } else {
                    vf_store(kept + step % STRIP_KEPT * HO_STRIP_WIDTH + (ptrdiff_t)v * HO_LANES,
                             term);
                }
                sum[v] = vf_add(sum[v], term);
            }
        }
        strip_flush(sum, strip->joined, start == 0, sums);
        if (log) {
            strip_flush(count, strip->joined, start == 0, ones);
        }
    }
}

/* With `finite`, nothing in the strip is NaN and no row is all -inf. */
HO_INLINE void strip_write(ho_format format, bool log, bool finite, const ho_strip *strip,
                           const vf maxima[STRIP_VECTORS], const vf factors[STRIP_VECTORS],
                           const float *kept) {
    const ho_strip own = *strip;
    for (int64_t step = 0; step < own.steps; step++) {
        HO_UNROLL_VECTORS
        for (int v = 0; v < STRIP_VECTORS; v++) {
            const int64_t at = step * HO_STRIP_WIDTH + (int64_t)v * HO_LANES;
            const vf x = strip_load(format, &own, step, v), shifted = vf_sub(x, maxima[v]);
            vf result =
                log ? vf_sub(shifted, factors[v])
                    : vf_mul(kept ? vf_load(kept + at) : vf_exp_nonpositive(shifted), factors[v]);
            if (!finite) {
                result =
                    vf_select(vf_eq(x, vf_set(-INFINITY)), vf_set(log ? -INFINITY : 0), result);
            }
            char *to = own.out + at * ho_format_size(format);
            if (finite && format == HO_BF16) {
                vu_store_high(to, vu_add(vf_bits(result), vf_nearest_increment(result)));
            } else {
                vf_store_as(format, to, result);
            }
        }
    }
}

HO_INLINE void softmax_strip(ho_format format, bool log, const ho_strip *strip) {
    vf maxima[STRIP_VECTORS], factors[STRIP_VECTORS];
    float kept[STRIP_KEPT * HO_STRIP_WIDTH], values[HO_STRIP_WIDTH];
    double sums[HO_STRIP_WIDTH], ones[HO_STRIP_WIDTH];
    sums[0] = ones[0] = 0;
    strip_maxima(format, strip, maxima);
    strip_sums(format, log, strip, maxima, kept, sums, ones);
    bool finite = true;
    for (int lane = 0; lane < (strip->joined ? 1 : HO_STRIP_WIDTH); lane++) {
        values[lane] = log ? log1pf((float)(sums[lane] + (ones[lane] - 1))) : 1 / (float)sums[lane];
        finite &= fabsf(values[lane]) < INFINITY;
    }
    for (int v = 0; v < STRIP_VECTORS; v++) {
        factors[v] = strip->joined ? vf_set(values[0]) : vf_load(values + (ptrdiff_t)v * HO_LANES);
    }
    if (finite && (log || strip->steps <= STRIP_KEPT)) {
        strip_write(format, log, true, strip, maxima, factors, kept);
    } else {
        strip_write(format, log, false, strip, maxima, factors, NULL);
    }
}

#define SOFTMAX_KERNEL(name, format, log)                                                          \
    static void name(const ho_strip *strip) { softmax_strip(format, log, strip); }
SOFTMAX_KERNEL(softmax_bf16, HO_BF16, false)
SOFTMAX_KERNEL(softmax_f16, HO_F16, false)
SOFTMAX_KERNEL(softmax_f32, HO_F32, false)
SOFTMAX_KERNEL(log_softmax_bf16, HO_BF16, true)
SOFTMAX_KERNEL(log_softmax_f16, HO_F16, true)
SOFTMAX_KERNEL(log_softmax_f32, HO_F32, true)

#endif
