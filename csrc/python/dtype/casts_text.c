#include "python/dtype/casts_text.h"

#include "python/dtype/code.h"
#include "python/dtype/convert.h"

/* The length that NumPy gives the text of its own floats. */
enum { TEXT_LENGTH = 32 };

NPY_CASTING ho_resolve_to_text(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                               PyArray_DTypeMeta *const *dtypes, PyArray_Descr *const *given,
                               PyArray_Descr **loop, npy_intp *Py_UNUSED(view_offset)) {
    const int type = dtypes[1]->type_num;
    const npy_intp size = type == NPY_UNICODE ? 4 * TEXT_LENGTH : TEXT_LENGTH;
    if (given[1]) {
        loop[1] = (PyArray_Descr *)Py_NewRef(given[1]);
    } else if (type == NPY_VSTRING) {
        loop[1] = PyArray_GetDefaultDescr(dtypes[1]);
    } else if ((loop[1] = PyArray_DescrNewFromType(type))) {
        PyDataType_SET_ELSIZE(loop[1], size);
    }
    if (!loop[1]) {
        return _NPY_ERROR_OCCURRED_IN_CAST;
    }
    loop[0] = (PyArray_Descr *)Py_NewRef(dtypes[0]->singleton);
    return type == NPY_VSTRING || PyDataType_ELSIZE(loop[1]) >= size ? NPY_SAFE_CASTING
                                                                     : NPY_SAME_KIND_CASTING;
}

NPY_CASTING ho_resolve_from_text(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                                 PyArray_DTypeMeta *const *dtypes, PyArray_Descr *const *given,
                                 PyArray_Descr **loop, npy_intp *Py_UNUSED(view_offset)) {
    loop[0] = (PyArray_Descr *)Py_NewRef(given[0]);
    loop[1] = (PyArray_Descr *)Py_NewRef(dtypes[1]->singleton);
    return NPY_UNSAFE_CASTING;
}

int ho_cast_to_text(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                    const npy_intp *strides, NpyAuxData *Py_UNUSED(auxdata)) {
    const ho_dtype *dtype = ho_dtype_of(context->descriptors[0]);
    int status = 0;
    for (npy_intp i = 0; i < *count && status == 0; i++) {
        PyObject *text =
            ho_code_to_text(dtype, ho_load_code(dtype, data[0] + i * strides[0], false));
        status = text ? PyArray_Pack(context->descriptors[1], data[1] + i * strides[1], text) : -1;
        Py_XDECREF(text);
    }
    return status;
}

/* A missing string is NaN if the dtype's marker is like NaN, and an error unless it is a string. */
static PyObject *load_variable_string(PyArray_StringDTypeObject *descr, const char *element,
                                      const ho_dtype *dtype) {
    npy_static_string string = descr->default_string;
    npy_string_allocator *allocator = NpyString_acquire_allocator(descr);
    const int missing =
        NpyString_load(allocator, (const npy_packed_static_string *)element, &string);
    /* Making bytes runs no Python code, which might want the allocator too. */
    PyObject *bytes =
        missing ? NULL : PyBytes_FromStringAndSize(string.buf, (Py_ssize_t)string.size);
    NpyString_release_allocator(allocator);
    if (missing < 0) {
        return PyErr_NoMemory();
    }
    if (!missing) {
        PyObject *text = bytes ? PyUnicode_FromEncodedObject(bytes, "utf-8", NULL) : NULL;
        Py_XDECREF(bytes);
        return text;
    }
    if (descr->has_nan_na) {
        return PyFloat_FromDouble(NAN);
    }
    if (descr->na_object && !descr->has_string_na) {
        return PyErr_Format(PyExc_ValueError,
                            "the missing value %R cannot be cast to %s; replace it, or use "
                            "StringDType(na_object=np.nan)",
                            descr->na_object, ho_info(dtype->format).name);
    }
    return descr->na_object ? Py_NewRef(descr->na_object) : PyUnicode_FromString("");
}

int ho_cast_from_text(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                      const npy_intp *strides, NpyAuxData *Py_UNUSED(auxdata)) {
    PyArray_Descr *descr = context->descriptors[0];
    const ho_dtype *dtype = ho_dtype_of(context->descriptors[1]);
    for (npy_intp i = 0; i < *count; i++) {
        char *element = data[0] + i * strides[0];
        PyObject *text =
            descr->type_num == NPY_VSTRING
                ? load_variable_string((PyArray_StringDTypeObject *)descr, element, dtype)
                : PyArray_Scalar(element, descr, NULL);
        double value;
        uint16_t code;
        const int status = text ? ho_object_to_double(dtype, text, &value) : -1;
        Py_XDECREF(text);
        if (status < 0 || ho_round_and_report(dtype, value, &code) < 0) {
            return -1;
        }
        ho_store_code(dtype, data[1] + i * strides[1], code, false);
    }
    return 0;
}
