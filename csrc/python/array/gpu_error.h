/* A failure of the CUDA back end as a Python exception. */
#ifndef HALFOPS_PYTHON_ARRAY_GPU_ERROR_H
#define HALFOPS_PYTHON_ARRAY_GPU_ERROR_H

#include "python/module.h"

#include "gpu/gpu.h"

/* Raises MemoryError or RuntimeError for a call that failed, unless a signal handler has raised.
 * Returns -1. */
int ho_raise_gpu_error(const ho_gpu_call *call);

#endif
