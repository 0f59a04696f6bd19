/* The Python capsules in which DLPack's tensors travel. */
#ifndef HALFOPS_PYTHON_ARRAY_DLPACK_CAPSULE_H
#define HALFOPS_PYTHON_ARRAY_DLPACK_CAPSULE_H

#include "python/module.h"

#include "core/base.h"
#include "python/array/dlpack_abi.h"

#define HO_DL_LEGACY "dltensor"
#define HO_DL_VERSIONED "dltensor_versioned"

/* A capsule that owns an ho_dl_versioned or an ho_dl_legacy. On failure the caller still does. */
PyObject *ho_new_capsule(void *managed, bool versioned);

#endif
