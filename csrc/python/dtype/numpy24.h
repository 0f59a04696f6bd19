/* A DType-API class with a legacy type number, on NumPy 2.4. */
#ifndef HALFOPS_PYTHON_DTYPE_NUMPY24_H
#define HALFOPS_PYTHON_DTYPE_NUMPY24_H

#include "python/module.h"

/* What the slot NPY_DT_legacy_descriptor_proto does from NumPy 2.5 on. */
int ho_register_on_numpy_2_4(PyArray_DTypeMeta *dtype, PyArrayDTypeMeta_Spec *spec,
                             PyArray_DescrProto *proto);

#endif
