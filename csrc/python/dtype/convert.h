/* Between one bfloat16 and Python's numbers or decimal text. Failure is -1 or NULL, with an
 * exception set. */
#ifndef HALFOPS_PYTHON_DTYPE_CONVERT_H
#define HALFOPS_PYTHON_DTYPE_CONVERT_H

#include "python/module.h"

/* A double that rounds to the bfloat16 that the number or text itself would. */
int ho_object_to_double(PyObject *object, double *value);
/* Rounds, and reports an overflow as np.errstate asks. */
int ho_round_and_report(double value, uint16_t *bits);
/* The shortest decimal that reads back as the same value. */
PyObject *ho_bf16_to_text(uint16_t bits);
PyArray_FromStrFunc ho_read_from_string;
PyArray_ScanFunc ho_read_from_file;

#endif
