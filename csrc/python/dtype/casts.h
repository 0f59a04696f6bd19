/* The casts of a dtype. */
#ifndef HALFOPS_PYTHON_DTYPE_CASTS_H
#define HALFOPS_PYTHON_DTYPE_CASTS_H

#include "python/dtype/dtype.h"

enum { HO_MAX_CASTS = 2 * (NPY_NTYPES_LEGACY + HO_ABSENT) + 1 };

/* `specs` ends in NULL and points into `storage`. NumPy copies what it keeps of them. */
typedef struct {
    PyArrayMethod_Spec *specs[HO_MAX_CASTS + 1];
    int count;
    struct ho_cast_storage {
        PyArrayMethod_Spec spec;
        PyArray_DTypeMeta *dtypes[2];
        PyType_Slot slots[4];
    } storage[HO_MAX_CASTS];
} ho_cast_list;

/* Adds to an empty list the dtype's copy, and then its casts to and from NumPy's own and
 * the earlier rows. */
void ho_list_casts(const ho_dtype *dtype, ho_cast_list *list);

#endif
