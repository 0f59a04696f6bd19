#include "python/array/descr.h"

#include "python/dtype/dtype.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "halfops needs a 64-bit platform");

/* Filled in once, from the table of formats. A format with no dtype of ours has NumPy's of its
 * name. */
static struct {
    PyArray_Descr *descr;
    char typestr[8];
} formats[HO_ABSENT];

int ho_init_descrs(PyObject *Py_UNUSED(module)) {
    for (const ho_dtype *ours = ho_dtypes; ours < ho_dtypes + ho_dtype_count; ours++) {
        formats[ours->format].descr = ours->meta->singleton;
    }
    for (int format = 0; format < HO_ABSENT; format++) {
        const bool ours = formats[format].descr;
        PyObject *name = PyUnicode_FromString(ho_format_name((ho_format)format));
        const bool found = name && (ours || PyArray_DescrConverter(name, &formats[format].descr));
        Py_XDECREF(name);
        if (!found) {
            return -1;
        }
        const int size = ho_format_size((ho_format)format);
        PyOS_snprintf(formats[format].typestr, sizeof formats[format].typestr, "%c%c%d",
                      size > 1 ? '<' : '|', ours ? 'V' : formats[format].descr->kind, size);
    }
    return 0;
}

const char *ho_typestr(ho_format format) { return formats[format].typestr; }

PyArray_Descr *ho_format_descr(ho_format format) {
    return (PyArray_Descr *)Py_NewRef(formats[format].descr);
}

ho_format ho_descr_format(PyArray_Descr *descr) {
    for (int format = 0; format < HO_ABSENT; format++) {
        if (descr->type_num == formats[format].descr->type_num) {
            return (ho_format)format;
        }
    }
    /* long and long long are two types of one size. */
    if (PyTypeNum_ISSIGNED(descr->type_num) && PyDataType_ELSIZE(descr) == 8) {
        return HO_I64;
    }
    const ho_dtype *alike = ho_find_dtype(descr);
    return alike ? alike->format : HO_ABSENT;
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
