/* Operands from DLPack. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H

#include "python/array/operand.h"

/* An importer; see import.h. */
int ho_import_dlpack(ho_operand *operand, PyObject *object);

/* The same with no allocation, where the object's type has DLPack's C interface. The caller vouches
 * that `owner` keeps the memory alive, and that it may be written. */
int ho_borrow_dlpack(ho_operand *operand, PyObject *object, PyObject *owner);

#endif
