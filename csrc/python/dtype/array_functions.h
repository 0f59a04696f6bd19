/* The functions through which NumPy works on bfloat16 arrays outside ufuncs and casts. */
#ifndef HALFOPS_PYTHON_DTYPE_ARRAY_FUNCTIONS_H
#define HALFOPS_PYTHON_DTYPE_ARRAY_FUNCTIONS_H

#include "python/module.h"

void ho_fill_array_functions(PyArray_ArrFuncs *functions);
PyArray_CopySwapNFunc ho_copy_elements;
/* Keeps the unrounded value of an element that was just set, for np.arange. */
void ho_note_element(const void *element, double value);

#endif
