/* Operands in general, and those from NumPy and the buffer protocol. */
#include "python/array/operand.h"

#include "python/dtype/dtype.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "halfops needs a 64-bit platform");

static const struct {
    const char *name, *typestr;
    int type_number;
} formats[HO_ABSENT] = {
    [HO_BF16] = {"bfloat16", "<V2", NPY_NOTYPE}, [HO_F16] = {"float16", "<f2", NPY_HALF},
    [HO_F32] = {"float32", "<f4", NPY_FLOAT},    [HO_F64] = {"float64", "<f8", NPY_DOUBLE},
    [HO_BOOL] = {"bool", "|b1", NPY_BOOL},       [HO_I16] = {"int16", "<i2", NPY_INT16},
    [HO_I64] = {"int64", "<i8", NPY_INT64},
};

const char *ho_format_name(ho_format format) { return formats[format].name; }

const char *ho_typestr(ho_format format) { return formats[format].typestr; }

PyArray_Descr *ho_format_descr(ho_format format) {
    return format == HO_BF16 ? (PyArray_Descr *)Py_NewRef(ho_bfloat16_descr())
                             : PyArray_DescrFromType(formats[format].type_number);
}

ho_format ho_descr_format(PyArray_Descr *descr) {
    if (descr->type_num == ho_bfloat16_dtype.type_num) {
        return HO_BF16;
    }
    for (int format = HO_F16; format < HO_ABSENT; format++) {
        if (descr->type_num == formats[format].type_number) {
            return (ho_format)format;
        }
    }
    if (PyTypeNum_ISSIGNED(descr->type_num) && PyDataType_ELSIZE(descr) == 8) {
        return HO_I64;
    }
    return ho_is_any_bfloat16(descr) ? HO_BF16 : HO_ABSENT;
}

int ho_parse_dtype(PyObject *argument, ho_format *format) {
    PyArray_Descr *descr = NULL;
    *format = HO_ABSENT;
    if (argument != Py_None && PyArray_DescrConverter(argument, &descr)) {
        *format = PyArray_ISNBO(descr->byteorder) ? ho_descr_format(descr) : HO_ABSENT;
        Py_DECREF(descr);
    }
    if (!(HO_FLOATS >> *format & 1)) {
        PyErr_Clear();
        PyErr_Format(
            PyExc_TypeError,
            "dtype is %R; it must be NumPy's float64, float32 or float16, or halfops.bfloat16",
            argument);
        return -1;
    }
    return 0;
}

PyObject *ho_shape_tuple(int ndim, const int64_t *shape) {
    return PyArray_IntTupleFromIntp(ndim, (const npy_intp *)shape);
}

PyObject *ho_numpy_view(const ho_array *array, bool writable) {
    PyArray_Descr *descr = ho_format_descr(array->format);
    if (array->swapped) {
        Py_SETREF(descr, PyArray_DescrNewByteorder(descr, NPY_SWAP));
    }
    return descr ? PyArray_NewFromDescr(&PyArray_Type, descr, array->ndim,
                                        (const npy_intp *)array->shape,
                                        (const npy_intp *)array->strides, array->data,
                                        writable ? NPY_ARRAY_WRITEABLE : 0, NULL)
                 : NULL;
}

PyObject *ho_optional_attribute(PyObject *object, PyObject *name) {
    PyObject *value = PyObject_GetAttr(object, name);
    if (!value && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
    }
    return value;
}

void ho_operand_init(ho_operand *operand, const char *name, Py_ssize_t position) {
    /* The buffers are left alone, since an optimizer step may have thousands of operands. */
    operand->array = (ho_array){.format = HO_ABSENT};
    operand->name = name;
    operand->position = position;
    operand->dtype[0] = '\0';
    operand->device = HO_HOST;
    operand->writable = false;
    operand->dense_bytes = 0;
    operand->order = HO_ORDER_OURS;
    operand->stream = operand->owner = NULL;
    operand->allocated_dims = NULL;
}

void ho_operand_release(ho_operand *operand) {
    Py_CLEAR(operand->owner);
    if (operand->allocated_dims) {
        PyMem_Free(operand->allocated_dims);
        operand->allocated_dims = NULL;
    }
}

const char *ho_label(ho_operand *operand) {
    if (operand->position < 0) {
        return operand->name;
    }
    PyOS_snprintf(operand->label, sizeof operand->label, "%s[%zd]", operand->name,
                  operand->position);
    return operand->label;
}

int ho_refuse(ho_operand *operand, PyObject *type, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *text = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    if (text) {
        PyErr_Format(type, "%s %U", ho_label(operand), text);
        Py_DECREF(text);
    }
    return -1;
}

/* Far above any memory, and far enough below 2^63 for the sums and products that plans make. */
#define MAX_EXTENT ((int64_t)1 << 60)

/* False if the product is beyond MAX_EXTENT. */
HO_INLINE bool multiply(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product) && *product <= MAX_EXTENT &&
           *product >= -MAX_EXTENT;
}

int ho_operand_set_dims(ho_operand *operand, int64_t ndim, const int64_t *shape,
                        const int64_t *strides, int64_t unit) {
    if (ndim < 0 || ndim > HO_MAX_DIMS || (ndim > 0 && !shape)) {
        return ho_refuse(operand, PyExc_ValueError,
                         "has no valid shape: it must have 0 to %d dimensions", HO_MAX_DIMS);
    }
    int64_t *dims = operand->small_dims;
    if (2 * (size_t)ndim > HO_COUNT_OF(operand->small_dims) &&
        !(dims = operand->allocated_dims = PyMem_Malloc(2 * (size_t)ndim * sizeof *dims))) {
        PyErr_NoMemory();
        return -1;
    }
    const int64_t size = ho_format_size(operand->array.format);
    int64_t count = 1, span = 0, reach;
    bool empty = false, dense = true;
    for (int64_t d = ndim - 1; d >= 0; d--) {
        const int64_t length = dims[d] = shape[d], steps = ho_max(length, 1) - 1;
        const uint64_t dense_stride = (uint64_t)count * (uint64_t)size;
        int64_t stride = size;
        if (length < 0 ||
            (strides ? steps && !multiply(strides[d], unit, &stride)
                     : !multiply(count, size, &stride)) ||
            !multiply(count, steps + 1, &count) || !multiply(stride, steps, &reach) ||
            (span += ho_abs(reach)) > MAX_EXTENT || (!strides && count > MAX_EXTENT / 8)) {
            return ho_refuse(operand, PyExc_ValueError,
                             "has a negative length, or a shape or strides that overflow");
        }
        dims[ndim + d] = stride;
        empty |= length == 0;
        dense &= !steps || (uint64_t)stride == dense_stride;
    }
    if (!operand->array.data && !empty) {
        return ho_refuse(operand, PyExc_ValueError, "has elements but a null data pointer");
    }
    operand->dense_bytes = dense && !empty ? span + size : 0;
    operand->array.ndim = (int)ndim;
    operand->array.shape = dims;
    operand->array.strides = dims + ndim;
    return 0;
}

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
    const int status = array ? import_numpy(operand, array) : -1;
    Py_XDECREF(array);
    Py_XDECREF(view);
    return status;
}

int ho_operand_import(ho_operand *operand, PyObject *object) {
    static int (*const importers[])(ho_operand *, PyObject *) = {
        import_numpy,  ho_import_device_array, ho_import_dlpack, ho_import_cuda_interface,
        import_buffer,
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

int ho_operand_require(ho_operand *operand, unsigned allowed) {
    const ho_format format = operand->array.format;
    if (allowed >> format & 1) {
        return 0;
    }
    char choices[96] = "";
    for (int choice = 0; choice < HO_ABSENT; choice++) {
        if (allowed >> choice & 1) {
            const size_t used = strlen(choices);
            const char *separator = !used ? "" : allowed >> (choice + 1) ? ", " : " or ";
            PyOS_snprintf(choices + used, sizeof choices - used, "%s%s", separator,
                          formats[choice].name);
        }
    }
    const char *name = format == HO_ABSENT ? operand->dtype : formats[format].name;
    const bool untyped =
        !strcmp(name, "uint8") || !strcmp(name, "uint16") || !strcmp(name, "bytes_");
    return ho_refuse(operand, PyExc_TypeError, "has dtype %s; it must be %s%s", name, choices,
                     untyped && (allowed >> HO_BF16 & 1)
                         ? ". If it holds bfloat16 bits, pass np.frombuffer(buf, halfops.bfloat16)"
                         : "");
}
