/* halfops.cuda.DeviceArray: a C-contiguous array in a GPU's memory. */
#ifndef HALFOPS_PYTHON_ARRAY_DEVICE_ARRAY_H
#define HALFOPS_PYTHON_ARRAY_DEVICE_ARRAY_H

#include "python/array/operand.h"

/* A new, uninitialised DeviceArray. */
PyObject *ho_new_device_array(int device, ho_format format, int ndim, const int64_t *shape);

/* A new DeviceArray with the elements of a host array. */
PyObject *ho_copy_to_device(const ho_array *array, int device);

bool ho_is_device_array(PyObject *object);

/* An importer; see import.h. */
int ho_import_device_array(ho_operand *operand, PyObject *object);

#endif
