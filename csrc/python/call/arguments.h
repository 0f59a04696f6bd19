/* The arguments that are not arrays. Functions that return an int return 0, or -1 with an exception
 * set. */
#ifndef HALFOPS_PYTHON_CALL_ARGUMENTS_H
#define HALFOPS_PYTHON_CALL_ARGUMENTS_H

#include "python/array/operand.h"

/* A new reference to the value as an int. A bool is refused. `choices` is what would work. */
PyObject *ho_as_integer(PyObject *value, const char *name, const char *choices);

/* Reads one axis, which may be negative. `choices` is what a message says would work. */
int ho_parse_axis(PyObject *item, int ndim, const char *choices, int *axis);

/* Reads one axis or, with `tuples`, a tuple of them, as a bit for each. */
int ho_parse_axes(PyObject *argument, int ndim, bool tuples, const char *choices, uint64_t *axes);

/* Reads "cuda", "cuda:N" or "cpu". Plain "cuda" gives HO_ANY_GPU. */
int ho_parse_device(PyObject *argument, int *device);

/* Replaces HO_ANY_GPU with the thread's current device, or 0 if it has none. */
int ho_choose_gpu(int *device);

/* Reads a dtype argument, which must be a floating-point format. */
int ho_parse_dtype(PyObject *argument, ho_format *format);
/* The same, or a narrow format. */
int ho_parse_any_dtype(PyObject *argument, ho_format *format);

/* A float or an int. A NumPy scalar is an array instead, since it has a dtype of its own. */
bool ho_is_python_number(PyObject *object);

/* Reads one. An int that is not `exact` in a double is rounded to odd, so that rounding it again,
 * to float32 or less, gives what rounding it once would. */
int ho_parse_number(PyObject *number, double *value, bool *exact);

#endif
