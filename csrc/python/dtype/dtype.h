/* The bfloat16 DType, for the rest of the module. All of it is valid after ho_init_dtype. */
#ifndef HALFOPS_PYTHON_DTYPE_DTYPE_H
#define HALFOPS_PYTHON_DTYPE_DTYPE_H

#include "python/module.h"

#include "core/base.h"

/* The DType class. */
extern PyArray_DTypeMeta ho_bfloat16_dtype;

/* The descriptor in native byte order: a borrowed reference. */
PyArray_Descr *ho_bfloat16_descr(void);

/* A new reference, or NULL with an exception set. */
PyObject *ho_bfloat16_scalar(uint16_t bits);

/* True for ours and for another package's, such as ml_dtypes', in either byte order. */
bool ho_is_any_bfloat16(PyArray_Descr *descr);

#endif
