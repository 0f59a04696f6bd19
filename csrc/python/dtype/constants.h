/* What np.finfo asks a dtype for. */
#ifndef HALFOPS_PYTHON_DTYPE_CONSTANTS_H
#define HALFOPS_PYTHON_DTYPE_CONSTANTS_H

#include "python/module.h"

/* The slot NPY_DT_get_constant. */
int ho_get_constant(PyArray_Descr *descr, int id, void *data);

#endif
