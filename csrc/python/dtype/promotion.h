/* The dtype that one of ours and another have in common. */
#ifndef HALFOPS_PYTHON_DTYPE_PROMOTION_H
#define HALFOPS_PYTHON_DTYPE_PROMOTION_H

#include "python/module.h"

PyArrayDTypeMeta_CommonDType ho_common_dtype;

/* To be called once the dtypes are registered with ho_common_dtype. */
void ho_keep_python_scalars_weak(void);

#endif
