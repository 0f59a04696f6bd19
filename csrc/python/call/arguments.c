#include "python/call/arguments.h"

#include <float.h>

#include "python/array/gpu_error.h"

/* A torch.dtype is known by its text, which is "torch." and NumPy's name for it. */
static ho_format torch_format(PyObject *dtype) {
    PyObject *string = PyObject_Str(dtype);
    const char *text = string ? PyUnicode_AsUTF8(string) : NULL,
               *dot = text ? strchr(text, '.') : NULL;
    ho_format found = HO_ABSENT;
    for (int format = 0; dot && format < HO_ABSENT; format++) {
        found = strcmp(dot + 1, ho_format_name((ho_format)format)) ? found : (ho_format)format;
    }
    Py_XDECREF(string);
    return found;
}

static int parse_dtype(PyObject *argument, unsigned allowed, ho_format *format) {
    PyArray_Descr *descr = NULL;
    *format = HO_ABSENT;
    if (!strcmp(Py_TYPE(argument)->tp_name, "torch.dtype")) {
        *format = torch_format(argument);
    } else if (argument != Py_None && PyArray_DescrConverter(argument, &descr)) {
        *format = PyArray_ISNBO(descr->byteorder) ? ho_descr_format(descr) : HO_ABSENT;
        Py_DECREF(descr);
    }
    if (!(allowed >> *format & 1)) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError,
                     "dtype is %R; it must be float64, float32, float16 or bfloat16%s", argument,
                     allowed & HO_NARROW_SET ? HO_OR_NARROW : "");
        return -1;
    }
    return 0;
}

int ho_parse_dtype(PyObject *argument, ho_format *format) {
    return parse_dtype(argument, HO_FLOATS, format);
}

int ho_parse_any_dtype(PyObject *argument, ho_format *format) {
    return parse_dtype(argument, HO_FLOATS | HO_NARROW_SET, format);
}

int ho_parse_device(PyObject *argument, int *device) {
    /* By its text, so that a torch.device will do. */
    PyObject *string = PyObject_Str(argument);
    const char *text = string ? PyUnicode_AsUTF8(string) : NULL;
    int status = text ? 0 : -1;
    if (text && (!strcmp(text, "cpu") || !strcmp(text, "cpu:0"))) {
        *device = HO_HOST;
    } else if (text && !strcmp(text, "cuda")) {
        *device = HO_ANY_GPU;
    } else if (text && !strncmp(text, "cuda:", 5) && text[5] && strlen(text) < 14 &&
               !text[5 + strspn(text + 5, "0123456789")]) {
        *device = (int)strtol(text + 5, NULL, 10);
    } else if (text) {
        PyErr_Format(PyUnicode_Check(argument) ? PyExc_ValueError : PyExc_TypeError,
                     "device is %R; it must be None, 'cpu', 'cuda' or 'cuda:N'", argument);
        status = -1;
    }
    Py_XDECREF(string);
    return status;
}

/* Every array and tensor has an __index__, so only calling it tells. */
PyObject *ho_as_integer(PyObject *value, const char *name, const char *choices) {
    PyObject *integer = PyBool_Check(value) ? NULL : PyNumber_Index(value);
    if (!integer && (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_TypeError))) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s has %R; it must be %s", name, value, choices);
    }
    return integer;
}

int ho_parse_axis(PyObject *item, int ndim, const char *choices, int *axis) {
    PyObject *integer = ho_as_integer(item, "axis", choices);
    if (!integer) {
        return -1;
    }
    const Py_ssize_t value = PyNumber_AsSsize_t(integer, NULL);
    Py_DECREF(integer);
    if (value >= -ndim && value < ndim) {
        *axis = (int)(value < 0 ? value + ndim : value);
        return 0;
    }
    PyObject *module = PyImport_ImportModule("numpy.exceptions");
    PyObject *error = module ? PyObject_CallMethod(module, "AxisError", "Oi", item, ndim) : NULL;
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    }
    Py_XDECREF(error);
    Py_XDECREF(module);
    return -1;
}

int ho_parse_axes(PyObject *argument, int ndim, bool tuples, const char *choices, uint64_t *axes) {
    const bool several = tuples && PyTuple_Check(argument);
    *axes = 0;
    for (Py_ssize_t i = 0; i < (several ? PyTuple_GET_SIZE(argument) : 1); i++) {
        int axis;
        if (ho_parse_axis(several ? PyTuple_GET_ITEM(argument, i) : argument, ndim, choices,
                          &axis) < 0) {
            return -1;
        }
        if (*axes >> axis & 1) {
            PyErr_Format(PyExc_ValueError,
                         "axis is %R, in which axis %d is repeated; name each once", argument,
                         axis);
            return -1;
        }
        *axes |= (uint64_t)1 << axis;
    }
    return 0;
}

bool ho_is_python_number(PyObject *object) {
    return PyFloat_CheckExact(object) || PyLong_Check(object);
}

int ho_parse_number(PyObject *number, double *value, bool *exact) {
    *exact = true;
    if (PyFloat_CheckExact(number)) {
        *value = PyFloat_AS_DOUBLE(number);
        return 0;
    }
    *value = PyLong_AsDouble(number);
    if (*value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        int sign;
        PyLong_AsLongAndOverflow(number, &sign);
        *value = sign * DBL_MAX;
    }
    if (fabs(*value) < 0x1p53) {
        return 0;
    }
    PyObject *rounded = PyLong_FromDouble(*value);
    const int above = rounded ? PyObject_RichCompareBool(number, rounded, Py_GT) : -1;
    const int below = above >= 0 ? PyObject_RichCompareBool(number, rounded, Py_LT) : -1;
    Py_XDECREF(rounded);
    uint64_t bits;
    memcpy(&bits, value, sizeof bits);
    *exact = !above && !below;
    if (!*exact && !(bits & 1)) {
        *value = nextafter(*value, above ? INFINITY : -INFINITY);
    }
    return below < 0 ? -1 : 0;
}

int ho_choose_gpu(int *device) {
    if (*device != HO_ANY_GPU) {
        return 0;
    }
    ho_gpu_call call;
    PyThreadState *thread = PyEval_SaveThread();
    const bool usable = ho_gpu_count(&call) > 0;
    *device = ho_gpu_current(&call);
    PyEval_RestoreThread(thread);
    /* That there is no GPU is told when the call begins, after any fault in its arguments. */
    return usable && call.failed ? ho_raise_gpu_error(&call) : 0;
}
