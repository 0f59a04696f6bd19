/* Operands from DLPack. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_IMPORT_H

#include "python/array/operand.h"

/* An importer; see import.h. */
int ho_import_dlpack(ho_operand *operand, PyObject *object);

#endif
