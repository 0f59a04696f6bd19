/* Formats and arrays in NumPy's terms. */
#ifndef HALFOPS_PYTHON_ARRAY_DESCR_H
#define HALFOPS_PYTHON_ARRAY_DESCR_H

#include "python/module.h"

#include "plan/array.h"

HO_INLINE const char *ho_format_name(ho_format format) { return ho_info(format).name; }
/* For __cuda_array_interface__, where PyTorch and CuPy call bfloat16 "<V2". A narrow format is
 * "|V1", which does not say which. */
const char *ho_typestr(ho_format format);
/* A new reference. */
PyArray_Descr *ho_format_descr(ho_format format);
ho_format ho_descr_format(PyArray_Descr *descr);

/* New references. ho_numpy_view does not keep the memory alive. */
PyObject *ho_shape_tuple(int ndim, const int64_t *shape);
PyObject *ho_numpy_view(const ho_array *array, bool writable);

#endif
