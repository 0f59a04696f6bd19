#include "python/dtype/promotion.h"

#include "python/dtype/dtype.h"
#include "python/dtype/peers.h"

/* The smallest dtype that holds every value of both, with Python's scalars weak. A narrow
 * one counts as bfloat16 beside anything but those and itself. Of several
 * operands NumPy picks one that answers, and asks it about all the rest. So this answers even where
 * the other would, as for object. */
PyArray_DTypeMeta *ho_common_dtype(PyArray_DTypeMeta *self, PyArray_DTypeMeta *other) {
    const ho_dtype *twin = other->singleton ? ho_find_dtype(other->singleton) : NULL;
    if (other == &PyArray_PyLongDType || other == &PyArray_PyFloatDType ||
        (twin && twin->meta == self)) {
        return NPY_DT_NewRef(self);
    }
    if (twin || ho_is_peer(other->type_num)) {
        return NPY_DT_NewRef(&ho_bfloat16_dtype);
    }
    if (other == &PyArray_PyComplexDType) {
        return NPY_DT_NewRef(&PyArray_CFloatDType);
    }
    switch (other->type_num) {
    case NPY_BOOL:
    case NPY_BYTE:
    case NPY_UBYTE: return NPY_DT_NewRef(&ho_bfloat16_dtype);
    case NPY_HALF:
    case NPY_SHORT:
    case NPY_USHORT: return NPY_DT_NewRef(&PyArray_FloatDType);
    case NPY_OBJECT:
    case NPY_STRING:
    case NPY_UNICODE: return NPY_DT_NewRef(other);
    default:
        if (PyTypeNum_ISNUMBER(other->type_num)) {
            return NPY_DT_NewRef(PyTypeNum_ISINTEGER(other->type_num) ? &PyArray_DoubleDType
                                                                      : other);
        }
        return (PyArray_DTypeMeta *)Py_NewRef(Py_NotImplemented);
    }
}

/* Python's scalars stay weak when they come first, as in np.where(mask, 0.0, x).
 *
 * NumPy asks the first operand's DType for the common one. That of a Python float answers for any
 * dtype with a legacy type number as float16 would, which makes float32 of bfloat16, and the dtype
 * is never asked. That of a Python complex answers too, and is then asked about the other operands,
 * which it does not know. No public call changes that. So the DTypes of Python's scalars are made
 * to pass the question on when it is about one of ours. Every other answer stays their own. */

static struct {
    PyArray_DTypeMeta *dtype;
    PyArrayDTypeMeta_CommonDType *common_dtype;
} originals[3];

static PyArray_DTypeMeta *defer_to_ours(PyArray_DTypeMeta *self, PyArray_DTypeMeta *other) {
    for (size_t i = 0; i < ho_dtype_count; i++) {
        if (other == ho_dtypes[i].meta) {
            return (PyArray_DTypeMeta *)Py_NewRef(Py_NotImplemented);
        }
    }
    const int index = self == originals[2].dtype ? 2 : self == originals[1].dtype;
    return originals[index].common_dtype(self, other);
}

/* dtype_api.h says that the slots are stored in the order of their numbers, from 1. */
static PyArrayDTypeMeta_CommonDType **slot_of(PyArray_DTypeMeta *dtype) {
    return (PyArrayDTypeMeta_CommonDType **)dtype->dt_slots + (NPY_DT_common_dtype - 1);
}

void ho_keep_python_scalars_weak(void) {
    /* Nothing is touched in a NumPy that stores them otherwise. */
    if (*slot_of(&ho_bfloat16_dtype) != ho_common_dtype) {
        return;
    }
    PyArray_DTypeMeta *const dtypes[] = {&PyArray_PyLongDType, &PyArray_PyFloatDType,
                                         &PyArray_PyComplexDType};
    for (size_t i = 0; i < HO_COUNT_OF(dtypes); i++) {
        originals[i].dtype = dtypes[i];
        originals[i].common_dtype = *slot_of(dtypes[i]);
        *slot_of(dtypes[i]) = defer_to_ours;
    }
}
