#include "python/array/import.h"

#include "python/array/cuda_interface.h"
#include "python/array/device_array.h"
#include "python/array/dlpack_import.h"
#include "python/array/tensor.h"

static int is_masked(PyObject *array) {
    if (PyArray_CheckExact(array)) {
        return 0;
    }
    PyObject *module = PyImport_ImportModule("numpy.ma");
    PyObject *type = module ? PyObject_GetAttrString(module, "MaskedArray") : NULL;
    const int masked = type ? PyObject_IsInstance(array, type) : -1;
    Py_XDECREF(type);
    Py_XDECREF(module);
    return masked;
}

static int import_numpy(ho_operand *operand, PyObject *object) {
    if (!PyArray_Check(object) && !PyArray_IsScalar(object, Generic)) {
        return 0;
    }
    operand->owner = PyArray_Check(object) ? Py_NewRef(object) : PyArray_FromScalar(object, NULL);
    const int masked = operand->owner ? is_masked(operand->owner) : -1;
    if (masked) {
        return masked < 0 ? -1
                          : ho_refuse(operand, PyExc_TypeError,
                                      "is a masked array, whose mask would be ignored; pass its "
                                      ".filled(value) or .compressed()");
    }
    PyArrayObject *array = (PyArrayObject *)operand->owner;
    operand->array.data = PyArray_BYTES(array);
    operand->array.format = ho_descr_format(PyArray_DESCR(array));
    operand->array.swapped = PyArray_ISBYTESWAPPED(array);
    operand->writable = operand->owner == object && PyArray_ISWRITEABLE(array);
    if (operand->array.format == HO_ABSENT) {
        const char *name = PyArray_DESCR(array)->typeobj->tp_name, *dot = strrchr(name, '.');
        PyOS_snprintf(operand->dtype, sizeof operand->dtype, "%s", dot ? dot + 1 : name);
    }
    return ho_operand_set_dims(operand, PyArray_NDIM(array), (const int64_t *)PyArray_DIMS(array),
                               (const int64_t *)PyArray_STRIDES(array), 1) < 0
               ? -1
               : 1;
}

/* NumPy reads the format string, and the array that it makes holds the buffer. */
static int import_buffer(ho_operand *operand, PyObject *object) {
    if (!PyObject_CheckBuffer(object)) {
        return 0;
    }
    PyObject *view = PyMemoryView_FromObject(object);
    PyObject *array = view ? PyArray_FromAny(view, NULL, 0, 0, 0, NULL) : NULL;
    const int status =
        array ? import_numpy(operand, array)
              : ho_pass_on_refusal(operand,
                                   PyErr_ExceptionMatches(PyExc_ValueError) ? PyExc_ValueError
                                                                            : PyExc_TypeError,
                                   "has a buffer that cannot be read");
    Py_XDECREF(array);
    Py_XDECREF(view);
    return status;
}

int ho_operand_import(ho_operand *operand, PyObject *object) {
    static int (*const importers[])(ho_operand *, PyObject *) = {
        import_numpy,     ho_import_device_array,   ho_import_tensor,
        ho_import_dlpack, ho_import_cuda_interface, import_buffer,
    };
    for (size_t i = 0; i < HO_COUNT_OF(importers); i++) {
        const int status = importers[i](operand, object);
        if (status) {
            return status < 0 ? -1 : 0;
        }
    }
    return ho_refuse(operand, PyExc_TypeError,
                     "is of type %s; it must be a NumPy array, or an object with the buffer "
                     "protocol, __dlpack__ or __cuda_array_interface__",
                     Py_TYPE(object)->tp_name);
}
