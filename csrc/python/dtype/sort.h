/* Sorting, comparing, argmax and argmin, as NumPy asks for them. */
#ifndef HALFOPS_PYTHON_DTYPE_SORT_H
#define HALFOPS_PYTHON_DTYPE_SORT_H

#include "python/dtype/dtype.h"

void ho_fill_order_functions(ho_dtype *dtype);
/* Returns 0, or -1 with an exception set. */
int ho_add_sort_methods(ho_dtype *dtype);

#endif
