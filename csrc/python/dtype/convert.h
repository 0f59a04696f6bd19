/* Between one element and Python's numbers or decimal text. Failure is -1 or NULL, with an
 * exception set. */
#ifndef HALFOPS_PYTHON_DTYPE_CONVERT_H
#define HALFOPS_PYTHON_DTYPE_CONVERT_H

#include "python/dtype/dtype.h"

/* A double that rounds to the element that the number or text itself would. */
int ho_object_to_double(const ho_dtype *dtype, PyObject *object, double *value);
/* Rounds, and reports an overflow, or a value that has no code, as np.errstate asks. */
int ho_round_and_report(const ho_dtype *dtype, double value, uint16_t *code);
/* The shortest decimal that reads back as the same value. */
PyObject *ho_code_to_text(const ho_dtype *dtype, uint16_t code);
PyArray_FromStrFunc ho_read_from_string;
PyArray_ScanFunc ho_read_from_file;

#endif
