/* np.dot, inner, tensordot, vdot, convolve and correlate. */
#ifndef HALFOPS_PYTHON_DTYPE_DOT_H
#define HALFOPS_PYTHON_DTYPE_DOT_H

#include "python/module.h"

PyArray_DotFunc ho_dot;
/* To be called before each of NumPy's products begins, in the same thread. */
void ho_forget_dot_operands(void);
/* Returns 0, or -1 with an exception set. */
int ho_probe_dot(void);

#endif
