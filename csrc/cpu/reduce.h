/* Reductions over any axes: the plan that the CPU and the GPU share, and the run on the CPU. */
#ifndef HALFOPS_CPU_REDUCE_H
#define HALFOPS_CPU_REDUCE_H

#include "core/reduction.h"
#include "kernels/block.h"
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

/* A box of the input: `count` outputs from `output`, and `length` of their elements from `element`.
 */
typedef struct {
    int64_t output, count, element, length;
} ho_box;

/* Copies a box to dense rows, or to dense columns of `pitch` elements. */
void ho_gather_box(char *buffer, const ho_reduce_plan *plan, ho_box box, bool by_columns,
                   int64_t pitch);

/* Finishes `count` partials and writes them to the outputs from `first`. The group is used up. */
void ho_write_group(const ho_reduce_plan *plan, int64_t first, ho_partials *group, int64_t count);
void ho_write_results(const ho_reduce_plan *plan, int64_t first, const ho_partial *partials,
                      int64_t count);

ho_outcome ho_cpu_reduce(const ho_reduce_plan *plan, bool (*interrupted)(void));

#endif
