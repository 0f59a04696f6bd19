/* Giving a ufunc a bfloat16 loop. */
#ifndef HALFOPS_PYTHON_UFUNC_UFUNCS_H
#define HALFOPS_PYTHON_UFUNC_UFUNCS_H

#include "python/ufunc/promoters.h"

/* A new reference to the NumPy ufunc of that name, or NULL with an exception set. */
PyObject *ho_numpy_ufunc(const char *name);

/* `types` is like "yi->y": y is bfloat16, and the other letters are NumPy's. Returns 0, or -1 with
 * an exception set. */
int ho_add_loop(PyObject *ufunc, const char *types, NPY_ARRAYMETHOD_FLAGS flags,
                PyType_Slot *slots);

#endif
