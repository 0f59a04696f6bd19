/* Products of matrices, a packed block at a time. */
#ifndef HALFOPS_CPU_PRODUCT_PACKED_H
#define HALFOPS_CPU_PRODUCT_PACKED_H

#include <stdatomic.h>

#include "cpu/product_matrices.h"

/* For the tests: pack in pairs even without the processor's bfloat16 dot product. */
extern atomic_bool ho_pairing_is_forced;

/* No size is zero. The bits do not depend on the CPU target, the threads or the layout. If memory
 * runs out, nothing has been written. */
ho_product_notes ho_product_packed(const ho_product *product, bool (*interrupted)(void));

#endif
