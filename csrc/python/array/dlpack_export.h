/* Handing arrays to other libraries through DLPack. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_EXPORT_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_EXPORT_H

#include "python/array/operand.h"

/* The arguments of a __dlpack__ method. */
typedef struct {
    PyObject *stream; /* borrowed, for the caller to order */
    bool versioned;
    bool copy;    /* The caller must export a copy, */
    bool to_host; /* and a GPU's array must go to the host. */
} ho_dlpack_request;

/* For an array on `device`. Returns 0, or -1 with an exception set. */
int ho_parse_dlpack_request(PyObject *args, PyObject *kwargs, int device,
                            ho_dlpack_request *request);

/* A capsule that shares the operand's memory and holds its owner. */
PyObject *ho_export_dlpack(const ho_operand *operand, const ho_dlpack_request *request);

/* That of the host, or of a GPU on which halfops has made an array. */
int ho_dlpack_device_type(int device);

#endif
