/* The norms, on joined strips whose padding is zeros. */
#ifndef HALFOPS_KERNELS_NORMS_H
#define HALFOPS_KERNELS_NORMS_H

#include "kernels/doubles.h"
#include "kernels/rows.h"

enum { NORM_DOUBLES = STRIP_VECTORS * SUM_HALVES };

/* By halving, as strip_collect does. */
HO_INLINE double norm_collect(sum_doubles lanes[NORM_DOUBLES]) {
    HO_UNROLL_VECTORS
    for (int half = NORM_DOUBLES / 2; half > 0; half /= 2) {
        HO_UNROLL_VECTORS
        for (int v = 0; v < half; v++) {
            lanes[v] += lanes[v + half];
        }
    }
    sum_doubles last = lanes[0];
    HO_UNROLL
    for (int level = 1; level <= 3; level++) {
        const int half = SUM_LANES >> level;
        HO_UNROLL
        for (int lane = 0; lane < half; lane++) {
            last[lane] += last[lane + half];
        }
    }
    return last[0];
}

/* The first pass fetches the output, and the second what is likely to be the next input. */
HO_INLINE void norm_fetch(const char *row, int64_t offset, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += HO_LINE_BYTES) {
        HO_PREFETCH(row, offset + line);
    }
}

/* The sums of the elements and of their squares, in double, where no square overflows or vanishes.
 * If `shifted`, they are float32, and are measured from the first. */
HO_INLINE void norm_exact_sums(ho_format format, bool shifted, const char *x, int64_t length,
                               double *sum, double *squares) {
    const int64_t step_bytes = (int64_t)HO_STRIP_WIDTH * ho_format_size(format);
    const float first = shifted ? ho_load_as_f32(format, x) : 0;
    sum_doubles plain[NORM_DOUBLES] = {{0}}, squared[NORM_DOUBLES] = {{0}};
    for (int64_t step = 0; step * HO_STRIP_WIDTH < length; step++) {
        HO_UNROLL_VECTORS
        for (int v = 0; v < STRIP_VECTORS; v++) {
            sum_narrow narrow = {strip_load(format, x + step * step_bytes, v)};
            if (shifted) {
                const int64_t left = length - step * HO_STRIP_WIDTH - (int64_t)v * HO_LANES;
                narrow.lanes = vf_select(vu_gt_signed(vu_set((uint32_t)left), vu_iota()),
                                         narrow.lanes, vf_set(first));
            }
            const sum_wide wide = {__builtin_convertvector(narrow.floats, sum_both)};
            HO_UNROLL
            for (int h = 0; h < SUM_HALVES; h++) {
                const sum_doubles term = shifted ? wide.halves[h] - (double)first : wide.halves[h];
                plain[v * SUM_HALVES + h] += term;
                squared[v * SUM_HALVES + h] += term * term;
            }
        }
    }
    *sum = norm_collect(plain);
    *squares = norm_collect(squared);
}

/* The sum of the squares, in float32 for a run at a time. With `sum`, also that of the elements,
 * wholly in double: an element near the mean needs all its bits. */
HO_INLINE double norm_quick_sums(ho_format format, const char *x, const char *out, int64_t steps,
                                 double *sum) {
    const int64_t step_bytes = (int64_t)HO_STRIP_WIDTH * ho_format_size(format);
    sum_doubles plain[NORM_DOUBLES] = {{0}};
    double squares = 0;
    for (int64_t start = 0; start < steps; start += STRIP_RUN) {
        vf squared[STRIP_VECTORS];
        HO_UNROLL_VECTORS
        for (int v = 0; v < STRIP_VECTORS; v++) {
            squared[v] = vf_set(0);
        }
        for (int64_t step = start; step < ho_min(start + STRIP_RUN, steps); step++) {
            norm_fetch(out, step * step_bytes, step_bytes);
            HO_UNROLL_VECTORS
            for (int v = 0; v < STRIP_VECTORS; v++) {
                const sum_narrow narrow = {strip_load(format, x + step * step_bytes, v)};
                const sum_wide wide = {__builtin_convertvector(narrow.floats, sum_both)};
                squared[v] = vf_fma(narrow.lanes, narrow.lanes, squared[v]);
                HO_UNROLL
                for (int h = 0; sum && h < SUM_HALVES; h++) {
                    plain[v * SUM_HALVES + h] += wide.halves[h];
                }
            }
        }
        strip_flush(&squares, true, 0, squared, false);
    }
    if (sum) {
        *sum = norm_collect(plain);
    }
    return squares;
}

/* The quick sums are done again if a square may have left float32's range, or if the mean is larger
 * than the spread, so that taking it off would cancel more than a bit. Where it dwarfs the spread,
 * the sums of 16-bit values are exact in double as they are, and float32 needs a shift. */
HO_INLINE ho_partial norm_statistic(ho_format format, ho_row_rule rule, const char *x,
                                    const char *out, int64_t length) {
    const bool centers = ho_row(rule).statistic == HO_MOMENTS;
    double sum = 0, origin = 0;
    double squares =
        norm_quick_sums(format, x, out, ho_ceil_div(length, HO_STRIP_WIDTH), centers ? &sum : NULL);
    if (squares < 0x1p-80 || squares == INFINITY || 2 * sum * sum > squares * (double)length) {
        const bool shifted = centers && ho_format_size(format) > 2;
        origin = shifted ? ho_load_as_f32(format, x) : 0;
        norm_exact_sums(format, shifted, x, length, &sum, &squares);
    }
    return centers ? ho_moments_about(origin, sum, squares, length) : (ho_partial){.sum = squares};
}

/* A weight or a bias, as it is read step by step. One that is absent stays on one step. */
typedef struct {
    const char *data;
    int64_t stride, step_bytes;
} norm_operand;

HO_INLINE norm_operand norm_or_constant(ho_format format, ho_strip_operand given, float constant,
                                        float step[HO_STRIP_WIDTH]) {
    if (given.data) {
        return (norm_operand){given.data, given.stride,
                              (int64_t)HO_STRIP_WIDTH * ho_format_size(format)};
    }
    strip_fill(format, (char *)step, 1, constant);
    return (norm_operand){(const char *)step, 0, 0};
}

HO_INLINE void norm_write(ho_format format, ho_row_rule rule, ho_strips strips, int s,
                          ho_row_scaling row, norm_operand weight, norm_operand bias) {
    const int64_t step_bytes = (int64_t)HO_STRIP_WIDTH * ho_format_size(format);
    const char *from = strips.x + s * strips.x_stride;
    const char *weights = weight.data + s * weight.stride, *biases = bias.data + s * bias.stride;
    char *to = strips.out + s * strips.out_stride;
    for (int64_t step = 0; step < strips.steps; step++) {
        norm_fetch(from, strips.count * strips.x_stride + step * step_bytes, step_bytes);
        vf results[STRIP_VECTORS];
        HO_UNROLL_VECTORS
        for (int v = 0; v < STRIP_VECTORS; v++) {
            results[v] =
                vf_row_normalize(rule, strip_load(format, from + step * step_bytes, v), row,
                                 strip_load(format, weights + step * weight.step_bytes, v),
                                 strip_load(format, biases + step * bias.step_bytes, v));
        }
        /* Every NaN here has come from bfloat16 operands, or is the default one. */
        strip_store(format, true, to + step * step_bytes, results);
    }
}

HO_INLINE void norm_strips(ho_format format, ho_row_rule rule, const ho_strips *given) {
    const ho_strips strips = *given;
    ho_partial own[HO_STRIP_WIDTH], *rows = strips.passes == HO_BOTH_PASSES ? own : strips.partials;
    for (int s = 0; strips.passes & HO_SUMMARIZE && s < strips.count; s++) {
        const char *x = strips.x + s * strips.x_stride;
        const char *out = strips.out ? strips.out + s * strips.out_stride : x;
        rows[s] = norm_statistic(format, rule, x, out, strips.length);
    }
    if (strips.passes & HO_FINISH) {
        ho_row_scaling scalings[HO_STRIP_WIDTH];
        float ones[HO_STRIP_WIDTH], zeros[HO_STRIP_WIDTH];
        const norm_operand weight = norm_or_constant(format, strips.weight, 1, ones),
                           bias = norm_or_constant(format, strips.bias, -0.0f, zeros);
        for (int s = 0; s < strips.count; s++) {
            scalings[s] = ho_scale_row(rule, strips.scalars, rows[s]);
        }
        for (int s = 0; s < strips.count; s++) {
            norm_write(format, rule, strips, s, scalings[s], weight, bias);
        }
    }
}

HO_NORM_RULES(ROW_KERNELS, norm_strips)

#endif
