/* Python's scalars stay weak when they come first, as in np.where(mask, 0.0, x).
 *
 * NumPy asks the first operand's DType for the common one. That of a Python float answers for any
 * dtype with a legacy type number as float16 would, which makes float32 of bfloat16, and the dtype
 * is never asked. No public call changes that. So the DTypes of Python's scalars are made to pass
 * the question on when it is about bfloat16. Every other answer stays their own. */
#include "python/dtype/parts.h"

static struct {
    PyArray_DTypeMeta *dtype;
    PyArrayDTypeMeta_CommonDType *common_dtype;
} originals[2];

static PyArray_DTypeMeta *defer_to_bfloat16(PyArray_DTypeMeta *self, PyArray_DTypeMeta *other) {
    if (other == &ho_bfloat16_dtype) {
        return (PyArray_DTypeMeta *)Py_NewRef(Py_NotImplemented);
    }
    return originals[self == originals[1].dtype].common_dtype(self, other);
}

/* dtype_api.h says that the slots are stored in the order of their numbers, from 1. */
static PyArrayDTypeMeta_CommonDType **slot_of(PyArray_DTypeMeta *dtype) {
    return (PyArrayDTypeMeta_CommonDType **)dtype->dt_slots + (NPY_DT_common_dtype - 1);
}

void ho_keep_python_scalars_weak(PyArrayDTypeMeta_CommonDType *ours) {
    /* Nothing is touched in a NumPy that stores them otherwise. */
    if (*slot_of(&ho_bfloat16_dtype) != ours) {
        return;
    }
    PyArray_DTypeMeta *const dtypes[] = {&PyArray_PyLongDType, &PyArray_PyFloatDType};
    for (size_t i = 0; i < HO_COUNT_OF(dtypes); i++) {
        originals[i].dtype = dtypes[i];
        originals[i].common_dtype = *slot_of(dtypes[i]);
        *slot_of(dtypes[i]) = defer_to_bfloat16;
    }
}
