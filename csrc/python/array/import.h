/* Any library's array as an operand. */
#ifndef HALFOPS_PYTHON_ARRAY_IMPORT_H
#define HALFOPS_PYTHON_ARRAY_IMPORT_H

#include "python/array/operand.h"

/* Returns 0, or -1 with an exception set. It asks each importer in turn, which returns 1 if it took
 * the object, 0 if the object lacks its protocol, or -1. */
int ho_operand_import(ho_operand *operand, PyObject *object);

#endif
