/* Casts between our dtypes and those of ml_dtypes. */
#ifndef HALFOPS_PYTHON_DTYPE_PEERS_H
#define HALFOPS_PYTHON_DTYPE_PEERS_H

#include "python/dtype/dtype.h"

/* add_peer_casts(dtype[, tables]) registers casts between all of ours and another package's dtype,
 * and returns whether it could. That is one of our formats, or else has one byte and comes with
 * bytes: the bfloat16 of each of its codes, and then its code for each bfloat16. */
PyObject *ho_add_peer_casts(PyObject *module, PyObject *args);

/* Whether the type came with such tables. bfloat16 holds each of its values. */
bool ho_is_peer(int type_num);

#endif
