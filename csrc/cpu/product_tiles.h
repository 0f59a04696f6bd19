/* Large products, as tiles that are widened and given to a float32 BLAS. */
#ifndef HALFOPS_CPU_PRODUCT_TILES_H
#define HALFOPS_CPU_PRODUCT_TILES_H

#include "cpu/product_matrices.h"

/* A C-contiguous stack of matrices, which stands for their transposes if `transposed`. */
typedef struct {
    float *data;
    int64_t shape[3];
    bool transposed;
} ho_float_matrices;

typedef struct {
    /* Called once, for all the memory that the tiles use. NULL on failure. */
    float *(*allocate)(int64_t count, void **owner);
    void (*release)(void *owner);
    /* out = a @ b, where a stack of one `b` broadcasts. False on failure. */
    bool (*multiply)(void *owner, ho_float_matrices a, ho_float_matrices b, ho_float_matrices out);
} ho_blas;

/* No size is zero. If `multiply` fails, the product counts as interrupted. */
ho_product_notes ho_product_by_tiles(const ho_product *p, const ho_blas *blas,
                                     bool (*interrupted)(void));

#endif
