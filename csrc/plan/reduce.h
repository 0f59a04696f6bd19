/* The plan of a reduction over any axes, and the writing of its results on the host. */
#ifndef HALFOPS_PLAN_REDUCE_H
#define HALFOPS_PLAN_REDUCE_H

#include "core/reduction.h"
#include "plan/array.h"
#include "plan/partials.h"

/* Element i of output j is at ho_offset(kept, j) + ho_offset(reduced, i) from the input's `data`,
 * and its result goes to element j of `out`. Points into itself: do not copy. */
typedef struct {
    ho_reduction how;
    ho_array kept, reduced, out;
    int64_t outputs, length;
    /* Neighbouring outputs lie closer together than neighbouring elements of one output. */
    bool by_columns;
    ho_dims kept_dims, reduced_dims;
} ho_reduce_plan;

/* `axes` has a bit for each reduced axis. `out` is not empty, and has the input's other axes in
 * order, with or without axes of length 1 in place of the reduced ones. */
void ho_plan_reduction(ho_reduce_plan *plan, ho_reduction how, const ho_array *in, uint64_t axes,
                       const ho_array *out);

/* Finishes `count` partials and writes them to the outputs from `first`. The group is used up. */
void ho_write_group(const ho_reduce_plan *plan, int64_t first, ho_partials *group, int64_t count);
void ho_write_results(const ho_reduce_plan *plan, int64_t first, const ho_partial *partials,
                      int64_t count);

/* All the results of a plan whose length is 0. */
void ho_write_empty_results(const ho_reduce_plan *plan);

#endif
