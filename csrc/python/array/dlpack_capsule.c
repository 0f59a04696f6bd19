#include "python/array/dlpack_capsule.h"

/* A capsule that still has one of these names owns its tensor. A consumer renames it. */
static void destroy_capsule(PyObject *capsule) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyCapsule_IsValid(capsule, HO_DL_VERSIONED)) {
        ho_dl_versioned *managed = PyCapsule_GetPointer(capsule, HO_DL_VERSIONED);
        if (managed->deleter) {
            managed->deleter(managed);
        }
    } else if (PyCapsule_IsValid(capsule, HO_DL_LEGACY)) {
        ho_dl_legacy *managed = PyCapsule_GetPointer(capsule, HO_DL_LEGACY);
        if (managed->deleter) {
            managed->deleter(managed);
        }
    }
    PyErr_Restore(type, value, traceback);
}

PyObject *ho_new_capsule(void *managed, bool versioned) {
    return PyCapsule_New(managed, versioned ? HO_DL_VERSIONED : HO_DL_LEGACY, destroy_capsule);
}
