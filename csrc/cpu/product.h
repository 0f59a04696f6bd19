/* Stacks of bfloat16 matrix products, accumulated in float32 or better and rounded once. */
#ifndef HALFOPS_CPU_PRODUCT_H
#define HALFOPS_CPU_PRODUCT_H

#include "core/base.h"

/* Aligned elements, and strides in bytes. */
typedef struct {
    char *data;
    int64_t stack_stride, row_stride, column_stride;
} ho_matrices;

/* `stack` times: a (rows by depth) @ b (depth by columns) -> out. */
typedef struct {
    int64_t stack, rows, depth, columns;
    ho_matrices a, b, out;
} ho_product;

HO_INLINE ho_matrices ho_matrices_from(ho_matrices m, int64_t index, int64_t row, int64_t column) {
    m.data += index * m.stack_stride + row * m.row_stride + column * m.column_stride;
    return m;
}

HO_INLINE ho_matrices ho_transposed(ho_matrices m) {
    return (ho_matrices){m.data, m.stack_stride, m.column_stride, m.row_stride};
}

/* Notes about results, for ho_product_flags. They are combined by OR. */
typedef unsigned ho_product_notes;

/* Computes a product of any shape. The bits do not depend on the CPU target or the threads. */
ho_product_notes ho_product_run(const ho_product *product);

/* Copy between a stack of matrices and a C-contiguous float32 array of that shape. */
void ho_widen_matrices(float *to, ho_matrices from, const int64_t shape[3]);
ho_product_notes ho_narrow_matrices(ho_matrices to, const float *from, const int64_t shape[3]);

/* HO_FP_* flags. A NaN in the results is invalid unless there was one in the operands, and an
 * infinity is an overflow if the operands were all finite. */
unsigned ho_product_flags(const ho_product *product, ho_product_notes notes);

#endif
