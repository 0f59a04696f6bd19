/* NumPy's float32 matmul, as the BLAS of cpu/product_tiles.h. */
#ifndef HALFOPS_PYTHON_BLAS_H
#define HALFOPS_PYTHON_BLAS_H

#include "python/module.h"

#include "cpu/product_tiles.h"

/* Its callbacks take the GIL if their thread lacks it, and set an exception when they fail. */
extern const ho_blas ho_numpy_blas;

#endif
