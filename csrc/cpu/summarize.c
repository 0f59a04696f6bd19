#include "cpu/summarize.h"

#include "runtime/dispatch.h"

/* One panel's folds. Values are scaled by a power of two only where float32 is too narrow. */
typedef struct {
    ho_reduction how;
    const ho_panel *panel;
    ho_word centers[HO_MAX_GROUP], first[HO_MAX_GROUP], second[HO_MAX_GROUP];
    float scales[HO_MAX_GROUP];
    bool scaled;
    double means[HO_MAX_GROUP];
} folds;

static void fold(const folds *f, ho_fold which, ho_word *out) {
    ho_cpu()->fold[which][f->how.in](f->panel, f->centers, f->scales, out);
}

static ho_fold key_fold(ho_preparation preparation) { return (ho_fold)(HO_FOLD_KEY + preparation); }

static void reset_centers_and_scales(folds *f) {
    for (int j = 0, count = f->panel->count; j < count; j++) {
        f->centers[j].value = 0;
        f->scales[j] = 1;
    }
}

static bool all_within(const ho_word *words, int count, float low) {
    int outside = 0;
    for (int j = 0; j < count; j++) {
        const float magnitude = fabsf(words[j].value);
        outside |= !(magnitude >= low) | !(magnitude < INFINITY);
    }
    return !outside;
}

/* A sum that is not finite may have overflowed on the way. It cannot if its terms are scaled down,
 * and what underflows then is nothing beside the terms that overflowed. */
static void fold_sums(folds *f, bool fresh, const ho_partials *so_far) {
    const bool plain = f->how.preparation == HO_PLAIN;
    if (!plain) {
        reset_centers_and_scales(f);
    }
    fold(f, plain ? HO_FOLD_SUM : HO_FOLD_MAGNITUDE, f->first);
    if (all_within(f->first, f->panel->count, 0)) {
        return;
    }
    for (int j = 0; j < f->panel->count; j++) {
        const double sum = f->first[j].value;
        const bool settled = !fresh && (isnan(so_far->sum[j]) || so_far->sum[j] == sum);
        const bool retry = !isfinite(sum) && !settled;
        f->centers[j].value = 0;
        f->scales[j] = retry ? 0x1p-16f : 1;
        f->scaled |= retry;
    }
    if (f->scaled) {
        fold(f, plain ? HO_FOLD_DEVIATION : HO_FOLD_MAGNITUDE, f->first);
    }
}

HO_INLINE void center_as(ho_format format, folds *f) {
    const ho_panel panel = *f->panel;
    const int64_t step = panel.by_columns ? ho_format_size(format) : panel.stride;
    for (int j = 0; j < panel.count; j++) {
        f->centers[j].value = ho_load_as_f32(format, panel.data + j * step) * f->scales[j];
    }
}

#define CENTER_CASE(with, NAME, ...)                                                               \
    case HO_##NAME: center_as(HO_##NAME, f); return;
static void center_on_first_elements(folds *f) {
    switch (f->how.in) {
        HO_WIDE_FORMATS(CENTER_CASE, )
    HO_NOT_WIDE:
        break;
    }
    HO_UNREACHABLE();
}

/* The mean comes from the deviations from the first element, which are exact when the mean dwarfs
 * the spread. The squares are then taken about the float32 nearest to that mean. */
static void fold_squares_once(folds *f) {
    const ho_panel *panel = f->panel;
    if (f->how.accumulation == HO_VARIANCE) {
        center_on_first_elements(f);
        fold(f, HO_FOLD_DEVIATION, f->first);
        const double length = panel->length;
        for (int j = 0, count = panel->count; j < count; j++) {
            f->means[j] = f->centers[j].value + (double)f->first[j].value / length;
            f->centers[j].value = (float)f->means[j];
        }
    }
    fold(f, HO_FOLD_SQUARE, f->first);
}

/* What brings a largest magnitude to where neither its square nor that of its last bit leaves
 * float32's normal range. */
static float scale_for_squares(float largest) {
    if (largest == 0 || !isfinite(largest) || (largest >= 0x1p-20f && largest <= 0x1p40f)) {
        return 1;
    }
    return ldexpf(1, -(int)ho_max(ho_min(ilogbf(largest), 120), -120));
}

/* Whether every result is infinite or NaN, however the panel is scaled. Sums in double cannot
 * overflow, and a sum of plain squares is NaN only if an element is. */
static bool none_can_be_finite(const folds *f, bool fresh, const ho_partials *so_far) {
    bool none = true;
    for (int j = 0; none && j < f->panel->count; j++) {
        none = (!fresh && !isfinite(so_far->sum[j])) ||
               (f->how.accumulation == HO_SQUARE_SUM && isnan(f->first[j].value));
    }
    return none;
}

static void fold_squares(folds *f, bool fresh, const ho_partials *so_far) {
    const float least = 0x1p-80f;
    reset_centers_and_scales(f);
    /* Tiny values are most likely followed by more of them. A value's scale depends on its own
     * elements alone, and so do its bits. */
    for (int j = 0; !fresh && j < f->panel->count; j++) {
        if (so_far->sum[j] > 0 && so_far->sum[j] < least) {
            f->scales[j] = scale_for_squares((float)sqrt(so_far->sum[j]));
            f->scaled = true;
        }
    }
    fold_squares_once(f);
    if (all_within(f->first, f->panel->count, least) || none_can_be_finite(f, fresh, so_far)) {
        return;
    }
    fold(f, HO_FOLD_MAGNITUDE_KEY, f->second);
    for (int j = 0; j < f->panel->count; j++) {
        if (!all_within(&f->first[j], 1, least)) {
            f->scales[j] = scale_for_squares(ho_key_value(f->second[j].integer));
        }
        f->scaled |= f->scales[j] != 1;
    }
    if (f->scaled) {
        fold_squares_once(f);
    }
}

static void fold_exponentials(folds *f) {
    fold(f, HO_FOLD_KEY, f->first);
    for (int j = 0, count = f->panel->count; j < count; j++) {
        f->centers[j].value = ho_key_value(f->first[j].integer);
    }
    fold(f, HO_FOLD_EXP, f->first);
}

/* False if no value has a new extreme, so that there is no index to look for. */
static bool fold_arg_extremes(folds *f, bool fresh, const ho_partials *so_far) {
    fold(f, key_fold(f->how.preparation), f->centers);
    bool improves = fresh;
    for (int j = 0; j < f->panel->count; j++) {
        f->centers[j].integer = ho_clamp_key(f->centers[j].integer);
        improves = improves || f->centers[j].integer > so_far->key[j];
    }
    if (improves) {
        fold(f, f->how.preparation == HO_NEGATED ? HO_FOLD_NEGATED_FIND : HO_FOLD_FIND, f->first);
    }
    return improves;
}

HO_INLINE ho_partial partial_of(ho_accumulation accumulation, const folds *f, int j,
                                int64_t first_index, bool scaled) {
    const double unscale = scaled ? 1 / (double)f->scales[j] : 1, sum = f->first[j].value;
    switch (accumulation) {
    case HO_SUM: return (ho_partial){.sum = sum * unscale};
    case HO_SQUARE_SUM: return (ho_partial){.sum = sum * unscale * unscale};
    case HO_VARIANCE: {
        ho_partial partial =
            ho_variance_about(f->centers[j].value, f->means[j], sum, f->panel->length);
        partial.sum *= unscale * unscale;
        partial.center *= unscale;
        return partial;
    }
    case HO_LOGSUMEXP: return (ho_partial){.sum = sum, .center = f->centers[j].value};
    case HO_EXTREME: return (ho_partial){.key = f->first[j].integer};
    case HO_ARG_EXTREME:
        return (ho_partial){.count = first_index + f->first[j].integer,
                            .key = f->centers[j].integer};
    case HO_MOMENTS:
    case HO_EXPONENTIALS: break;
    }
    HO_UNREACHABLE();
}

HO_INLINE void merge_each(ho_accumulation accumulation, const folds *f, int64_t first_index,
                          bool fresh, bool scaled, ho_partials *restrict partials) {
    for (int j = 0, count = f->panel->count; j < count; j++) {
        const ho_partial next = partial_of(accumulation, f, j, first_index, scaled);
        ho_set_partial(
            accumulation, partials, j,
            fresh ? next : ho_merge(accumulation, ho_get_partial(accumulation, partials, j), next));
    }
}

/* The usual cases get loops without branches. */
HO_INLINE void merge_all(ho_accumulation accumulation, const folds *f, int64_t first_index,
                         bool fresh, ho_partials *partials) {
    if (f->scaled) {
        merge_each(accumulation, f, first_index, fresh, true, partials);
    } else if (fresh) {
        merge_each(accumulation, f, first_index, true, false, partials);
    } else {
        merge_each(accumulation, f, first_index, false, false, partials);
    }
}

void ho_summarize(ho_reduction how, const ho_panel *panel, int64_t first_index, bool fresh,
                  ho_partials *partials) {
    folds f;
    f.how = how;
    f.panel = panel;
    f.scaled = false;
    switch (how.accumulation) {
    case HO_SUM:
        fold_sums(&f, fresh, partials);
        merge_all(HO_SUM, &f, 0, fresh, partials);
        break;
    case HO_SQUARE_SUM:
        fold_squares(&f, fresh, partials);
        merge_all(HO_SQUARE_SUM, &f, 0, fresh, partials);
        break;
    case HO_VARIANCE:
        fold_squares(&f, fresh, partials);
        merge_all(HO_VARIANCE, &f, 0, fresh, partials);
        break;
    case HO_LOGSUMEXP:
        fold_exponentials(&f);
        merge_all(HO_LOGSUMEXP, &f, 0, fresh, partials);
        break;
    case HO_EXTREME:
        fold(&f, key_fold(how.preparation), f.first);
        merge_all(HO_EXTREME, &f, 0, fresh, partials);
        break;
    case HO_ARG_EXTREME:
        if (fold_arg_extremes(&f, fresh, partials)) {
            merge_all(HO_ARG_EXTREME, &f, first_index, fresh, partials);
        }
        break;
    case HO_MOMENTS:
    case HO_EXPONENTIALS: HO_UNREACHABLE();
    }
}
