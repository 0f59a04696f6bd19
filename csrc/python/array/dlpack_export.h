/* Handing arrays to other libraries through DLPack. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_EXPORT_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_EXPORT_H

#include "python/array/operand.h"

/* The body of a __dlpack__ method: a capsule that shares the operand's memory and holds its owner.
 * `stream` receives the consumer's stream, borrowed, for the caller to order. */
PyObject *ho_export_dlpack(ho_operand *operand, PyObject *args, PyObject *kwargs,
                           PyObject **stream);

#endif
