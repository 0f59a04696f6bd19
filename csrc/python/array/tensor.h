/* PyTorch's tensors. DLPack gives an address for many that have no memory, drops their pending
 * negation, and tells autograd of no write. PyTorch is never imported from here. */
#ifndef HALFOPS_PYTHON_ARRAY_TENSOR_H
#define HALFOPS_PYTHON_ARRAY_TENSOR_H

#include "python/array/operand.h"

/* An importer; see import.h. */
int ho_import_tensor(ho_operand *operand, PyObject *object);

/* What tells autograd of a call's writes. It is made first, so that no lack of memory comes between
 * the write and the telling. Both are NULL if no tensor is written. */
typedef struct {
    PyObject *increment_version, *tensors;
} ho_tensor_writes;

/* Finds the tensors among the operands that are `written`. If it succeeds, call ho_end_writes. */
int ho_begin_writes(ho_tensor_writes *writes, const ho_operand *operands, Py_ssize_t count);

/* Raises the tensors' versions if the writes `happened`. It runs no bytecode, so no signal handler
 * can raise between them and this. */
int ho_end_writes(ho_tensor_writes *writes, bool happened);

#endif
