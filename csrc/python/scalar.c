/* halfops.bfloat16, the scalar type. */
#include "python/dtype_parts.h"

PyObject *ho_bfloat16_scalar(uint16_t bits) {
    ho_scalar *scalar = PyObject_New(ho_scalar, &ho_scalar_type);
    if (scalar) {
        scalar->bits = bits;
    }
    return (PyObject *)scalar;
}

int ho_bf16_from_object(PyObject *object, uint16_t *bits) {
    if (Py_IS_TYPE(object, &ho_scalar_type)) {
        *bits = ((ho_scalar *)object)->bits;
        return 0;
    }
    const double value = PyFloat_AsDouble(object);
    *bits = ho_bf16_from_f64(value);
    return value == -1 && PyErr_Occurred() ? -1 : 0;
}

static PyObject *scalar_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                            PyObject *Py_UNUSED(kwargs)) {
    PyObject *value = NULL;
    uint16_t bits = 0;
    if (!PyArg_ParseTuple(args, "|O:bfloat16", &value) ||
        (value && ho_bf16_from_object(value, &bits) < 0)) {
        return NULL;
    }
    return ho_bfloat16_scalar(bits);
}

static PyObject *scalar_repr(PyObject *self) {
    PyObject *value = PyFloat_FromDouble(ho_bf16_to_f32(((ho_scalar *)self)->bits));
    PyObject *text = value ? PyObject_Repr(value) : NULL;
    Py_XDECREF(value);
    return text;
}

PyTypeObject ho_scalar_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "halfops.bfloat16",
    .tp_basicsize = sizeof(ho_scalar),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = scalar_new,
    .tp_repr = scalar_repr,
    .tp_str = scalar_repr,
};

int ho_ready_scalar_type(void) {
    ho_scalar_type.tp_base = &PyFloatingArrType_Type;
    return PyType_Ready(&ho_scalar_type);
}
