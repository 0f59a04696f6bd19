/* Stacks of matrix products, accumulated in float32 or better and rounded once. */
#ifndef HALFOPS_CPU_PRODUCT_H
#define HALFOPS_CPU_PRODUCT_H

#include "cpu/product_tiles.h"
#include "plan/product.h"

/* Computes a product in the way that suits its shape. `interrupted` may be NULL. */
ho_product_notes ho_product_run(const ho_product *product, const ho_blas *blas,
                                bool (*interrupted)(void));

/* The same for each stack of a plan, until one fails or is interrupted. */
ho_product_notes ho_cpu_product(const ho_product_plan *plan, const ho_blas *blas,
                                bool (*interrupted)(void));

#endif
