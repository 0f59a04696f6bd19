/* Products of matrices, a packed block at a time. */
#ifndef HALFOPS_CPU_PRODUCT_PACKED_H
#define HALFOPS_CPU_PRODUCT_PACKED_H

#include "cpu/product_matrices.h"

/* Whether the product would use the processor's bfloat16 dot product. */
bool ho_product_is_paired(const ho_product *p);

/* No size is zero. The bits do not depend on the CPU target, the threads or the layout. If memory
 * runs out, nothing has been written. */
ho_product_notes ho_product_packed(const ho_product *product, bool (*interrupted)(void));

#endif
