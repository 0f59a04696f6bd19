/* Operands from DLPack. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H

#include "python/array/operand.h"

#include "python/array/dlpack_abi.h"

/* An importer; see import.h. */
int ho_import_dlpack(ho_operand *operand, PyObject *object);

/* A type's C interface, which costs a fraction of a call to __dlpack__ and names the producer's
 * stream. NULL with no exception set means that it has none. */
const ho_dl_exchange *ho_find_exchange(PyObject *type);

/* Imports through `borrow_from_object`, which allocates nothing. The caller vouches that `owner`
 * keeps the memory alive, and that it may be written. */
int ho_borrow_dlpack(ho_operand *operand, const ho_dl_exchange *exchange, PyObject *object,
                     PyObject *owner);

#endif
