/* A call of quantize or dequantize. */
#ifndef HALFOPS_PLAN_QUANTIZE_H
#define HALFOPS_PLAN_QUANTIZE_H

#include "core/quantize.h"
#include "plan/array.h"

/* Each array is reached by its index in C order, so its shape need not be the grid's. Points into
 * itself: do not copy. */
typedef struct {
    ho_scaling how;
    ho_grid grid;
    ho_array arrays[HO_QUANTIZED_PARTS]; /* with the fewest dimensions, and at least one */
    /* The float32 scale of the whole array is at `global` if that is set, and otherwise `factor`.
     */
    char *global;
    float factor;
    ho_dims dims[HO_QUANTIZED_PARTS];
} ho_quantize_plan;

/* For a shape that is not empty. `block` is positive. False if the grid has too many axes. */
bool ho_plan_grid(ho_grid *grid, ho_format element, int ndim, const int64_t *shape,
                  const int64_t *block);

ho_grid_axis ho_axis_of(int64_t length, int64_t block);

/* Sets the rows, the bands and the height from the axes. */
void ho_count_rows(ho_grid *grid);

/* One block of this many elements. */
ho_grid ho_whole_grid(int64_t count);

HO_INLINE int64_t ho_grid_elements(const ho_grid *grid) { return grid->rows * grid->last.length; }
HO_INLINE int64_t ho_grid_blocks(const ho_grid *grid) { return grid->bands * grid->last.blocks; }

void ho_plan_part(ho_quantize_plan *plan, ho_quantized_part part, const ho_array *array);

/* Writes the global scale, on the host, from the maximum of the finite elements. */
void ho_store_global_scale(const ho_quantize_plan *plan, uint32_t maximum);

#endif
