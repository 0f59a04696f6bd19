/* What the files that register ufunc loops share. */
#ifndef HALFOPS_PYTHON_UFUNC_UFUNCS_H
#define HALFOPS_PYTHON_UFUNC_UFUNCS_H

#include "python/module.h"

/* A new reference to the NumPy ufunc of that name, or NULL with an exception set. */
PyObject *ho_numpy_ufunc(const char *name);

/* These return 0, or -1 with an exception set. */

/* `types` is like "yi->y": y is bfloat16, and the other letters are NumPy's. */
int ho_add_loop(PyObject *ufunc, const char *types, NPY_ARRAYMETHOD_FLAGS flags,
                PyType_Slot *slots);

/* For calls whose input i is bfloat16 wherever bit i of `inputs` is set. */
int ho_add_promoter(PyObject *ufunc, unsigned inputs, PyArrayMethod_PromoterFunction *promoter);

/* Sends every mix of bfloat16 and other inputs to the loop that NEP 50 chooses. `types` are those
 * of the ufunc's bfloat16 loop. */
int ho_add_promoters(PyObject *ufunc, const char *types);

#endif
