/* Large products, as tiles that are widened and given to a float32 BLAS. */
#ifndef HALFOPS_CPU_PRODUCT_TILES_H
#define HALFOPS_CPU_PRODUCT_TILES_H

#include "cpu/product.h"

/* A C-contiguous stack of matrices, which stands for their transposes if `transposed`. */
typedef struct {
    float *data;
    int64_t shape[3];
    bool transposed;
} ho_float_matrices;

typedef struct {
    /* Called once, for all the memory that the tiles use. The context owns it. NULL on failure. */
    float *(*allocate)(void *context, int64_t count);
    /* out = a @ b, where a stack of one `b` broadcasts. False on failure. */
    bool (*multiply)(void *context, ho_float_matrices a, ho_float_matrices b,
                     ho_float_matrices out);
    void *context;
} ho_blas;

/* Whether it pays to widen the operands and use a float32 BLAS. */
bool ho_product_suits_blas(const ho_product *p);

/* Adds to *notes. False if a callback failed. */
bool ho_product_by_tiles(const ho_product *p, const ho_blas *blas, ho_product_notes *notes);

#endif
