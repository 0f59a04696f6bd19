/* The shapes of `a @ b`, as stacks of matrices. */
#ifndef HALFOPS_PLAN_PRODUCT_H
#define HALFOPS_PLAN_PRODUCT_H

#include "plan/array.h"

/* `stacks` stacks of `stack` products. Points into itself: do not copy. */
typedef struct {
    int64_t stacks, stack, rows, depth, columns;
    /* a, b and out. Their last three strides are along a stack, the rows and the columns; the
     * dimensions before those count the stacks. */
    ho_array arrays[3];
    int64_t shape[HO_MAX_DIMS + 1], strides[3][HO_MAX_DIMS + 1];
} ho_product_plan;

typedef enum { HO_SHAPES_FIT, HO_DEPTHS_DIFFER, HO_STACKS_DIFFER } ho_product_fit;

/* The result's shape. Each operand has a dimension. */
ho_product_fit ho_product_shape(const ho_array *a, const ho_array *b, int *ndim, int64_t *shape);

/* `out` has that shape, and is not empty. */
void ho_plan_product(ho_product_plan *plan, const ho_array *a, const ho_array *b,
                     const ho_array *out);

#endif
