/* What the files that make up the DType share with each other. */
#ifndef HALFOPS_PYTHON_DTYPE_PARTS_H
#define HALFOPS_PYTHON_DTYPE_PARTS_H

#include "python/dtype.h"

#include "core/formats.h"

/* NumPy expects the value of a user scalar straight after the object's header. */
typedef struct {
    PyObject ob_base;
    uint16_t bits;
} ho_scalar;

extern PyTypeObject ho_scalar_type;
int ho_ready_scalar_type(void);

/* Any Python number or text, rounded once. Returns -1 with an exception set. */
int ho_bf16_from_object(PyObject *object, uint16_t *bits);

/* The casts to and from NumPy's own dtypes, ending in NULL. */
PyArrayMethod_Spec **ho_cast_specs(void);

void ho_fill_array_functions(PyArray_ArrFuncs *functions);

/* What the slot NPY_DT_legacy_descriptor_proto does from NumPy 2.5 on. */
int ho_register_on_numpy_2_4(PyArray_DTypeMeta *dtype, PyArrayDTypeMeta_Spec *spec,
                             PyArray_DescrProto *proto);

/* An element at any alignment. */
static inline uint16_t ho_load_element(const void *from, bool swap) {
    uint16_t bits;
    memcpy(&bits, from, sizeof bits);
    return swap ? (uint16_t)(bits << 8 | bits >> 8) : bits;
}

static inline void ho_store_element(void *to, uint16_t bits, bool swap) {
    bits = ho_load_element(&bits, swap);
    memcpy(to, &bits, sizeof bits);
}

#endif
