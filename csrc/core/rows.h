/* The functions of whole rows. Each takes a statistic of its row, turns that into a factor, and
 * then finishes every element. A rule is a row of the table and two formulas. The formulas need a
 * lane vocabulary; the rest does not. */
#ifndef HALFOPS_CORE_ROWS_H
#define HALFOPS_CORE_ROWS_H

#include "core/reduction.h"

enum { HO_ROW_X, HO_ROW_OUT, HO_ROW_MASK, HO_ROW_OPERANDS };

/* A row that is split takes these apart, and its pieces' statistics are merged in between. */
typedef enum { HO_SUMMARIZE = 1, HO_FINISH = 2, HO_BOTH_PASSES = 3 } ho_row_passes;

typedef struct {
    const char *name;
    ho_accumulation statistic;
    /* Terms of exactly 1 are counted apart, and the total lacks the first, so that log1p sees the
     * small ones whole. */
    bool less_one;
    bool needs_terms; /* to finish an element, so that they are worth keeping */
    float masked;     /* the result for -inf, which is how a masked element arrives */
} ho_row_info;

/* X(with, NAME, name, the rest of ho_row_info), with vf_name_factor and vf_name below. */
#define HO_ROW_RULES(X, with)                                                                      \
    X(with, SOFTMAX, softmax, HO_EXPONENTIALS, false, true, 0)                                     \
    X(with, LOG_SOFTMAX, log_softmax, HO_EXPONENTIALS, true, false, -INFINITY)

#define HO_ROW_CONSTANT(with, NAME, ...) HO_##NAME,
typedef enum { HO_ROW_RULES(HO_ROW_CONSTANT, ) HO_ROW_RULE_COUNT } ho_row_rule;

#define HO_ROW_INFO(with, NAME, name, ...)                                                         \
    case HO_##NAME: {                                                                              \
        const ho_row_info row = {#name, __VA_ARGS__};                                              \
        return row;                                                                                \
    }
HO_CONSTEXPR ho_row_info ho_row(ho_row_rule rule) {
    switch (rule) {
        HO_ROW_RULES(HO_ROW_INFO, )
    case HO_ROW_RULE_COUNT: break;
    }
    HO_UNREACHABLE();
}

/* What a rule's factor is made from. */
HO_INLINE float ho_row_total(ho_row_rule rule, double sum, double ones) {
    return (float)(ho_row(rule).less_one ? sum + (ones - 1) : sum);
}

#if defined(HO_LANES)
#include "core/elementary.h"

/* An element is finished from its distance to the statistic's center, its term, and the factor. */

HO_INLINE vf vf_softmax_factor(vf total) { return vf_div(vf_set(1), total); }
HO_INLINE vf vf_softmax(vf distance, vf term, vf factor) {
    (void)distance;
    return vf_mul(term, factor);
}

HO_INLINE vf vf_log_softmax_factor(vf total) {
#if defined(HO_ON_GPU)
    return log1pf(total);
#else
    return vf_log1p(total);
#endif
}
HO_INLINE vf vf_log_softmax(vf distance, vf term, vf factor) {
    (void)term;
    return vf_sub(distance, factor);
}

#define HO_ROW_FACTOR(with, NAME, name, ...)                                                       \
    case HO_##NAME: return vf_##name##_factor(total);
HO_INLINE vf vf_row_factor(ho_row_rule rule, vf total) {
    switch (rule) {
        HO_ROW_RULES(HO_ROW_FACTOR, )
    case HO_ROW_RULE_COUNT: break;
    }
    HO_UNREACHABLE();
}

#define HO_ROW_FINISH(with, NAME, name, ...)                                                       \
    case HO_##NAME: return vf_##name(distance, term, factor);
HO_INLINE vf vf_row_finish(ho_row_rule rule, vf distance, vf term, vf factor) {
    switch (rule) {
        HO_ROW_RULES(HO_ROW_FINISH, )
    case HO_ROW_RULE_COUNT: break;
    }
    HO_UNREACHABLE();
}

HO_INLINE vf vf_row_unless_masked(ho_row_rule rule, vf x, vf result) {
    return vf_select(vf_eq(x, vf_set(-INFINITY)), vf_set(ho_row(rule).masked), result);
}
#endif

#endif
