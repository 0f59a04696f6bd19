/* Folds of a panel's rows or columns in float32: the inner loops of every reduction. */
#ifndef HALFOPS_KERNELS_FOLD_H
#define HALFOPS_KERNELS_FOLD_H

#include "core/elementary.h"
#include "core/rounding.h"
#include "kernels/block.h"

enum { FOLD_VECTORS = HO_ROW_PARTS / HO_LANES, FOLD_TAIL_VECTORS = HO_PANEL_MIN / HO_LANES };
/* Rows of a column panel that are read together: few enough for the hardware to prefetch. */
enum { FOLD_STREAMS = 8, FOLD_NARROW_BYTES = 256 };
/* In elements: a row that repays more work at its ends, and how closely a search narrows down the
 * place before it compares indices. */
enum { FOLD_LONG_ROW = 256, FOLD_SEARCHED = 512 };
/* What is read of one row before the next has its turn. */
enum { FOLD_TURN_BYTES = 256 };
/* Vectors of columns that are summed together, to hide the latency of an addition. */
enum { FOLD_SIDE_BY_SIDE = 8 };

HO_INLINE bool fold_is_sum(ho_fold fold) { return fold < HO_FOLD_KEY; }
HO_INLINE bool fold_is_find(ho_fold fold) { return fold >= HO_FOLD_FIND; }
HO_INLINE bool fold_is_key(ho_fold fold) { return !fold_is_sum(fold) && !fold_is_find(fold); }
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
    case HO_FOLD_KEY:
    case HO_FOLD_MAGNITUDE_KEY:
    case HO_FOLD_NEGATED_KEY:
        return vu_max_signed(so_far, vf_key((ho_preparation)(fold - HO_FOLD_KEY), x));
    case HO_FOLDS: break;
    }
    HO_UNREACHABLE();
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

/* A row that is being folded. If `raw`, the first parts hold elements as they are stored: the
 * signed maxima, unsigned maxima and signed minima of their bits. Every kind of extreme, and a NaN
 * if there is one, is among those, so keys can wait until the end. */
typedef struct {
    vu parts[FOLD_VECTORS];
} fold_state;
enum { FOLD_RAW_VECTORS = 3 };

HO_INLINE fold_state fold_begin(ho_fold fold, bool raw, const char *row) {
    fold_state state;
    HO_UNROLL_VECTORS
    for (int v = 0; v < FOLD_VECTORS; v++) {
        state.parts[v] = raw && v < FOLD_RAW_VECTORS ? vu_load(row) : fold_start(fold);
    }
    return state;
}

HO_INLINE void fold_raw(ho_format format, vu *parts, vu x) {
    const bool halves = ho_format_size(format) == 2;
    parts[0] = halves ? vh_max_signed(parts[0], x) : vu_max_signed(parts[0], x);
    parts[1] = halves ? vh_max_unsigned(parts[1], x) : vu_max_unsigned(parts[1], x);
    parts[2] = halves ? vh_min_signed(parts[2], x) : vu_min_signed(parts[2], x);
}

/* Takes in the whole rounds of HO_ROW_PARTS elements from `i` to `end`, and fetches what lies
 * `ahead` bytes on, unless that is 0. */
HO_INLINE void fold_rounds(ho_fold fold, ho_format format, bool raw, vu *parts, const char *row,
                           int i, int end, int64_t ahead, vu center, vf scale) {
    const int64_t size = ho_format_size(format);
    for (; i + HO_ROW_PARTS <= end; i += HO_ROW_PARTS) {
        for (int64_t line = 0; ahead && line < HO_ROW_PARTS * size; line += HO_LINE_BYTES) {
            HO_PREFETCH(row, i * size + line + ahead);
        }
        HO_UNROLL_VECTORS
        for (int v = 0; v < FOLD_VECTORS; v++) {
            if (!raw) {
                parts[v] =
                    fold_row_step(fold, format, parts[v], row, i + v * HO_LANES, center, scale);
            } else if (v < FOLD_VECTORS * size / 4) {
                fold_raw(format, parts, vu_load(row + i * size + v * sizeof(vu)));
            }
        }
    }
}

/* Takes in what is left after the whole rounds, and combines the parts. */
HO_INLINE uint32_t fold_end(ho_fold fold, ho_format format, bool raw, vu *parts, const char *row,
                            int length, vu center, vf scale) {
    if (raw) {
        vu stored[FOLD_RAW_VECTORS];
        HO_UNROLL_VECTORS
        for (int v = 0; v < FOLD_VECTORS; v++) {
            if (v < FOLD_RAW_VECTORS) {
                stored[v] = parts[v];
            }
            parts[v] = fold_start(fold);
        }
        const int count = (int)sizeof stored / ho_format_size(format);
        for (int i = 0; i < count; i += HO_LANES) {
            parts[0] =
                fold_row_step(fold, format, parts[0], (const char *)stored, i, center, scale);
        }
    }
    /* The rest goes in groups of HO_PANEL_MIN. The last is moved back to end with the row. */
    for (int i = length - length % HO_ROW_PARTS; i < length; i += HO_PANEL_MIN) {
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

/* Narrows a long row down to the first stretch whose largest key is at least `wanted`, which costs
 * less than searching it all. Returns how many elements it passed over. */
HO_INLINE int fold_narrow(ho_fold_kernel keys, ho_format format, const char **row, int *length,
                          int32_t wanted) {
    int passed = 0;
    for (; *length >= 2 * FOLD_SEARCHED; passed += FOLD_SEARCHED, *length -= FOLD_SEARCHED) {
        ho_word largest;
        keys(&(ho_panel){.data = *row, .length = FOLD_SEARCHED, .count = 1}, NULL, NULL, &largest);
        if (largest.integer >= wanted) {
            *length = FOLD_SEARCHED;
            break;
        }
        *row += (int64_t)FOLD_SEARCHED * ho_format_size(format);
    }
    return passed;
}

HO_INLINE vu fold_center(ho_fold fold, const ho_word *centers, int j) {
    return vu_set(fold_has_center(fold) ? (uint32_t)centers[j].integer : 0);
}
HO_INLINE vf fold_scale(ho_fold fold, const float *scales, int j) {
    return vf_set(fold_has_scale(fold) ? scales[j] : 1);
}

/* Folds the long rows j, j + apart, j + 2 * apart and so on, which take turns. */
HO_INLINE void fold_in_turns(ho_fold fold, ho_format format, ho_panel panel, int j, int apart,
                             const ho_word *centers, const float *scales, ho_word *out) {
    const bool raw = fold_is_key(fold);
    fold_state states[HO_ROW_STREAMS];
    const int turn = panel.uncached ? FOLD_TURN_BYTES / ho_format_size(format) : panel.length;
    const int64_t ahead = panel.uncached ? 0 : HO_STREAM_BYTES;
    for (int start = 0; start < panel.length; start += turn) {
        const int end = (int)ho_min(start + turn, panel.length);
        for (int k = j, s = 0; k < panel.count; k += apart, s++) {
            const char *row = panel.data + k * panel.stride;
            const vu center = fold_center(fold, centers, k);
            const vf scale = fold_scale(fold, scales, k);
            fold_state state = fold_begin(fold, raw, row);
            const int kept = raw ? FOLD_RAW_VECTORS : FOLD_VECTORS;
            if (start > 0) {
                HO_UNROLL_VECTORS
                for (int v = 0; v < kept; v++) {
                    state.parts[v] = states[s].parts[v];
                }
            }
            fold_rounds(fold, format, raw, state.parts, row, start, end, ahead, center, scale);
            HO_UNROLL_VECTORS
            for (int v = 0; v < kept; v++) {
                states[s].parts[v] = state.parts[v];
            }
            if (end == panel.length) {
                out[k].integer =
                    (int32_t)fold_end(fold, format, raw, state.parts, row, end, center, scale);
            }
        }
    }
}

/* `keys` is the kernel whose keys a search compares. */
HO_INLINE void fold_rows(ho_fold fold, ho_format format, ho_fold_kernel keys, ho_panel panel,
                         const ho_word *centers, const float *scales, ho_word *out) {
    /* The others are a second pass, or too slow for memory to be their limit. */
    panel.uncached &=
        HO_LANES > 1 && fold != HO_FOLD_DEVIATION && fold != HO_FOLD_EXP && !fold_is_find(fold);
    const bool in_turns =
        panel.length >= FOLD_LONG_ROW && (panel.uncached || (HO_LANES > 1 && fold_is_key(fold)));
    const int apart = panel.uncached ? (int)ho_ceil_div(panel.count, HO_ROW_STREAMS) : panel.count;
    /* A second pass finds its row in the cache, and meanwhile fetches the next one. */
    const int64_t ahead = fold == HO_FOLD_EXP ? (int64_t)panel.length * ho_format_size(format)
                          : panel.uncached    ? HO_STREAM_BYTES / HO_ROW_STREAMS
                                              : HO_STREAM_BYTES;
    for (int first = 0; in_turns && first < apart; first++) {
        fold_in_turns(fold, format, panel, first, apart, centers, scales, out);
    }
    for (int first = 0; !in_turns && first < apart; first++) {
        for (int j = first; j < panel.count; j += apart) {
            const char *row = panel.data + j * panel.stride;
            int length = panel.length;
            const int passed = fold_is_find(fold)
                                   ? fold_narrow(keys, format, &row, &length, centers[j].integer)
                                   : 0;
            const vu center = fold_center(fold, centers, j);
            const vf scale = fold_scale(fold, scales, j);
            fold_state state = fold_begin(fold, false, row);
            fold_rounds(fold, format, false, state.parts, row, 0, length, ahead, center, scale);
            const int32_t result =
                (int32_t)fold_end(fold, format, false, state.parts, row, length, center, scale);
            out[j].integer = result == INT32_MAX ? result : result + passed;
        }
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
#if HO_LANES == 1 && defined(__aarch64__)
        /* Keeps GCC 12 from vectorising this loop, as its code skips every other 16-bit row. */
        __asm__ volatile("");
#endif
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

#define FOLD_DECLARATION(fold, format)                                                             \
    static void fold_##fold##_##format(const ho_panel *panel, const ho_word *centers,              \
                                       const float *scales, ho_word *out)
#define FOLD_KEY_DECLARATION(fold, format, ...) FOLD_DECLARATION(fold, format);
HO_WIDE_FORMATS(FOLD_KEY_DECLARATION, KEY)
HO_WIDE_FORMATS(FOLD_KEY_DECLARATION, NEGATED_KEY)

#define FOLD_KERNEL(fold, format, ...)                                                             \
    FOLD_DECLARATION(fold, format) {                                                               \
        if (panel->by_columns) {                                                                   \
            fold_columns(HO_FOLD_##fold, HO_##format, *panel, centers, scales, out);               \
        } else {                                                                                   \
            fold_rows(HO_FOLD_##fold, HO_##format,                                                 \
                      HO_FOLD_##fold == HO_FOLD_FIND ? fold_KEY_##format                           \
                                                     : fold_NEGATED_KEY_##format,                  \
                      *panel, centers, scales, out);                                               \
        }                                                                                          \
    }
#define FOLD_KERNELS(fold) HO_WIDE_FORMATS(FOLD_KERNEL, fold)
#define FOLD_TABLE_ROW(fold) [HO_FOLD_##fold] = HO_BY_WIDE_FORMAT(fold_##fold),
#define EACH_FOLD(X)                                                                               \
    X(SUM)                                                                                         \
    X(DEVIATION)                                                                                   \
    X(MAGNITUDE) X(SQUARE) X(EXP) X(KEY) X(MAGNITUDE_KEY) X(NEGATED_KEY) X(FIND) X(NEGATED_FIND)

EACH_FOLD(FOLD_KERNELS)

#endif
