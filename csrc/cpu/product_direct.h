/* Dot, matrix-vector and small products, which read their operands where they lie. */
#ifndef HALFOPS_CPU_PRODUCT_DIRECT_H
#define HALFOPS_CPU_PRODUCT_DIRECT_H

#include "cpu/product_matrices.h"

/* Takes any shape, and no heap. The bits do not depend on the CPU target or the threads. */
ho_product_notes ho_product_direct(const ho_product *product, bool (*interrupted)(void));

#endif
