#include "python/array/descr.h"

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
