/* The partial results of a group of outputs, with each field in an array of its own so that the
 * loops over short rows vectorise. Only the fields that an accumulation uses are touched. */
#ifndef HALFOPS_PLAN_PARTIALS_H
#define HALFOPS_PLAN_PARTIALS_H

#include "core/reduction.h"

enum { HO_MAX_GROUP = 2048 };

typedef struct {
    double sum[HO_MAX_GROUP], center[HO_MAX_GROUP];
    int64_t count[HO_MAX_GROUP];
    int32_t key[HO_MAX_GROUP];
} ho_partials;

HO_INLINE ho_partial ho_get_partial(ho_accumulation accumulation, const ho_partials *group,
                                    int64_t j) {
    return (ho_partial){ho_uses_sum(accumulation) ? group->sum[j] : 0,
                        ho_uses_center(accumulation) ? group->center[j] : 0,
                        ho_uses_count(accumulation) ? group->count[j] : 0,
                        ho_uses_sum(accumulation) ? 0 : group->key[j]};
}

HO_INLINE void ho_set_partial(ho_accumulation accumulation, ho_partials *group, int64_t j,
                              ho_partial partial) {
    if (ho_uses_sum(accumulation)) {
        group->sum[j] = partial.sum;
    } else {
        group->key[j] = partial.key;
    }
    if (ho_uses_center(accumulation)) {
        group->center[j] = partial.center;
    }
    if (ho_uses_count(accumulation)) {
        group->count[j] = partial.count;
    }
}

#endif
