/* Folds of a panel's rows or columns in float32: the inner loops of every reduction. */
#ifndef HALFOPS_KERNELS_FOLD_H
#define HALFOPS_KERNELS_FOLD_H

#include "core/elementary.h"
#include "core/rounding.h"
#include "kernels/block.h"

enum { FOLD_VECTORS = HO_ROW_PARTS / HO_LANES, FOLD_TAIL_VECTORS = HO_PANEL_MIN / HO_LANES };
/* Rows of a column panel that are read together: few enough for the hardware to prefetch. */
enum { FOLD_STREAMS = 8, FOLD_NARROW_BYTES = 256 };
/* Vectors of columns that are summed together, to hide the latency of an addition. */
enum { FOLD_SIDE_BY_SIDE = 8 };

HO_INLINE bool fold_is_sum(ho_fold fold) { return fold < HO_FOLD_KEY; }
HO_INLINE bool fold_is_find(ho_fold fold) { return fold >= HO_FOLD_FIND; }
HO_INLINE bool fold_has_scale(ho_fold fold) { return fold > HO_FOLD_SUM && fold < HO_FOLD_EXP; }
HO_INLINE bool fold_has_center(ho_fold fold) {
    return fold_is_find(fold) ||
           (fold_is_sum(fold) && fold != HO_FOLD_SUM && fold != HO_FOLD_MAGNITUDE);
}

HO_INLINE vu fold_start(ho_fold fold) {
    return vu_set(fold_is_sum(fold) ? 0 : fold_is_find(fold) ? 0x7fffffff : 0x80000000);
}

HO_INLINE vu fold_combine(ho_fold fold, vu a, vu b) {
    if (fold_is_sum(fold)) {
        return vf_bits(vf_add(vf_from_bits(a), vf_from_bits(b)));
    }
    return fold_is_find(fold) ? vu_min_signed(a, b) : vu_max_signed(a, b);
}

HO_INLINE vu fold_step(ho_fold fold, vu so_far, vf x, vu index, vu center, vf scale) {
    const vf sum = vf_from_bits(so_far);
    switch (fold) {
    case HO_FOLD_SUM: return vf_bits(vf_add(sum, x));
    case HO_FOLD_MAGNITUDE: return vf_bits(vf_fma(vf_abs(x), scale, sum));
    case HO_FOLD_DEVIATION:
    case HO_FOLD_SQUARE: {
        const vf d = vf_fma(x, scale, vf_neg(vf_from_bits(center)));
        return vf_bits(fold == HO_FOLD_SQUARE ? vf_fma(d, d, sum) : vf_add(sum, d));
    }
    case HO_FOLD_EXP: return vf_bits(vf_add(sum, vf_exp_term(vf_sub(x, vf_from_bits(center)))));
    case HO_FOLD_FIND:
    case HO_FOLD_NEGATED_FIND: {
        const vu key = vf_key(fold == HO_FOLD_FIND ? HO_PLAIN : HO_NEGATED, x);
        return vu_select(vu_gt_signed(center, key), so_far, vu_min_signed(so_far, index));
    }
    default: return vu_max_signed(so_far, vf_key((ho_preparation)(fold - HO_FOLD_KEY), x));
    }
}

/* True in the lanes whose position, counted from `first`, is at least `unseen`. */
HO_INLINE vm fold_unseen(int first, int unseen) {
    return vu_gt_signed(vu_add(vu_set((uint32_t)first), vu_iota()), vu_set((uint32_t)(unseen - 1)));
}

HO_INLINE vu fold_row_step(ho_fold fold, ho_format format, vu so_far, const char *row, int i,
                           vu center, vf scale) {
    const vf x = vf_load_as(format, row + (int64_t)i * ho_format_size(format));
    return fold_step(fold, so_far, x, vu_add(vu_set((uint32_t)i), vu_iota()), center, scale);
}

HO_INLINE uint32_t fold_row(ho_fold fold, ho_format format, const char *row, int length, vu center,
                            vf scale) {
    vu parts[FOLD_VECTORS];
    HO_UNROLL_VECTORS
    for (int v = 0; v < FOLD_VECTORS; v++) {
        parts[v] = fold_start(fold);
    }
    int i = 0;
    for (; i + HO_ROW_PARTS <= length; i += HO_ROW_PARTS) {
        /* A second pass finds its row in the cache, and meanwhile fetches the next one. */
        const bool second = fold == HO_FOLD_EXP || fold_is_find(fold);
        const int64_t size = ho_format_size(format);
        for (int64_t line = 0; line < HO_ROW_PARTS * size; line += 64) {
            HO_PREFETCH(row, i * size + line + (second ? length * size : HO_STREAM_BYTES));
        }
        HO_UNROLL_VECTORS
        for (int v = 0; v < FOLD_VECTORS; v++) {
            parts[v] = fold_row_step(fold, format, parts[v], row, i + v * HO_LANES, center, scale);
        }
    }
    /* The rest goes in groups of HO_PANEL_MIN. The last is moved back to end with the row. */
    for (; i < length; i += HO_PANEL_MIN) {
        const int group = (int)ho_min(i, length - HO_PANEL_MIN);
        HO_UNROLL_VECTORS
        for (int v = 0; v < FOLD_TAIL_VECTORS; v++) {
            const int first = group + v * HO_LANES;
            const vu next = fold_row_step(fold, format, parts[v], row, first, center, scale);
            parts[v] = vu_select(fold_unseen(first, i), next, parts[v]);
        }
    }
    HO_UNROLL_VECTORS
    for (int level = 1; level <= 6; level++) {
        const int half = HO_ROW_PARTS >> level;
        HO_UNROLL_VECTORS
        for (int v = 0; v < half / HO_LANES; v++) {
            parts[v] = fold_combine(fold, parts[v], parts[v + half / HO_LANES]);
        }
        if (half < HO_LANES) {
            parts[0] = fold_combine(fold, parts[0], vu_move_down(parts[0], half));
        }
    }
    return vu_first(parts[0]);
}

HO_INLINE void fold_rows(ho_fold fold, ho_format format, ho_panel panel, const ho_word *centers,
                         const float *scales, ho_word *out) {
    for (int j = 0; j < panel.count; j++) {
        const vu center = vu_set(fold_has_center(fold) ? (uint32_t)centers[j].integer : 0);
        const vf scale = vf_set(fold_has_scale(fold) ? scales[j] : 1);
        out[j].integer = (int32_t)fold_row(fold, format, panel.data + j * panel.stride,
                                           panel.length, center, scale);
    }
}

/* Adds rows `top` to `bottom` to the columns of a few vectors, from column `first`. Those before
 * column `unseen` have had them already. */
HO_INLINE void fold_patch(ho_fold fold, ho_format format, ho_panel panel, int top, int bottom,
                          int first, int unseen, int vectors, const ho_word *centers,
                          const float *scales, ho_word *out) {
    const int64_t size = ho_format_size(format);
    vu so_far[FOLD_SIDE_BY_SIDE];
    HO_UNROLL
    for (int v = 0; v < vectors; v++) {
        so_far[v] = vu_load(out + first + (ptrdiff_t)v * HO_LANES);
    }
    const char *row = panel.data + top * panel.stride;
    for (int i = top; i < bottom; i++) {
        HO_UNROLL
        for (int v = 0; v < vectors; v++) {
            const int64_t j = first + v * HO_LANES;
            const vu center = fold_has_center(fold) ? vu_load(centers + j) : vu_set(0);
            const vf scale = fold_has_scale(fold) ? vf_load(scales + j) : vf_set(1);
            const vf x = vf_load_as(format, row + (i - top) * panel.stride + j * size);
            so_far[v] = fold_step(fold, so_far[v], x, vu_set((uint32_t)i), center, scale);
        }
    }
    if (first != unseen) {
        so_far[0] = vu_select(fold_unseen(first, unseen), so_far[0], vu_load(out + first));
    }
    HO_UNROLL
    for (int v = 0; v < vectors; v++) {
        vu_store(out + first + (ptrdiff_t)v * HO_LANES, so_far[v]);
    }
}

HO_INLINE void fold_columns(ho_fold fold, ho_format format, ho_panel panel, const ho_word *centers,
                            const float *scales, ho_word *out) {
    for (int j = 0; j < panel.count; j++) {
        out[j].integer = (int32_t)vu_first(fold_start(fold));
    }
    /* Rows that follow one another closely are a single stream. */
    const int band = ho_abs(panel.stride) <= FOLD_NARROW_BYTES ? panel.length : FOLD_STREAMS;
    const int vectors = fold == HO_FOLD_SUM ? FOLD_SIDE_BY_SIDE : FOLD_SIDE_BY_SIDE / 2,
              wide = vectors * HO_LANES;
    for (int top = 0; top < panel.length; top += band) {
        const int bottom = (int)ho_min(top + band, panel.length);
        int j = 0;
        for (; j + wide <= panel.count; j += wide) {
            fold_patch(fold, format, panel, top, bottom, j, j, vectors, centers, scales, out);
        }
        /* The last vector is moved back to end with the panel. */
        for (; j < panel.count; j += HO_LANES) {
            const int first = (int)ho_min(j, panel.count - HO_LANES);
            fold_patch(fold, format, panel, top, bottom, first, j, 1, centers, scales, out);
        }
    }
}

#define FOLD_KERNEL(fold, format)                                                                  \
    static void fold_##fold##_##format(const ho_panel *panel, const ho_word *centers,              \
                                       const float *scales, ho_word *out) {                        \
        if (panel->by_columns) {                                                                   \
            fold_columns(HO_FOLD_##fold, HO_##format, *panel, centers, scales, out);               \
        } else {                                                                                   \
            fold_rows(HO_FOLD_##fold, HO_##format, *panel, centers, scales, out);                  \
        }                                                                                          \
    }
#define FOLD_KERNELS(fold) FOLD_KERNEL(fold, BF16) FOLD_KERNEL(fold, F16) FOLD_KERNEL(fold, F32)
#define FOLD_TABLE_ROW(fold)                                                                       \
    [HO_FOLD_##fold] = {fold_##fold##_BF16, fold_##fold##_F16, fold_##fold##_F32},
#define EACH_FOLD(X)                                                                               \
    X(SUM)                                                                                         \
    X(DEVIATION)                                                                                   \
    X(MAGNITUDE) X(SQUARE) X(EXP) X(KEY) X(MAGNITUDE_KEY) X(NEGATED_KEY) X(FIND) X(NEGATED_FIND)

EACH_FOLD(FOLD_KERNELS)

#endif
