/* np.cumsum and np.cumprod of bfloat16, with the running float32 in a register. */
#ifndef HALFOPS_PYTHON_UFUNC_CUMULATIVE_H
#define HALFOPS_PYTHON_UFUNC_CUMULATIVE_H

#include "python/module.h"

#include "core/base.h"

/* Gives `add` or `multiply` a loop for float32 and bfloat16 to float32, and does nothing for other
 * ufuncs. Returns 0, or -1 with an exception set. */
int ho_add_cumulative_loop(PyObject *ufunc);

/* Whether the ufunc has been given that loop. */
bool ho_has_cumulative_loop(PyObject *ufunc);

#endif
