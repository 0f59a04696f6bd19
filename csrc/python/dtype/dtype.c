/* The bfloat16 DType class: its registration, promotion, constants and names. */
#include "python/dtype/parts.h"

#define FULL_NAME "halfops.bfloat16"

/* NPY_DT_legacy_descriptor_proto, which NumPy 2.4's headers lack, and the first version with it. */
enum { LEGACY_PROTO_SLOT = 2047, NUMPY_2_5_API_VERSION = 0x16 };

PyArray_Descr *ho_bfloat16_descr(void) { return ho_bfloat16_dtype.singleton; }

bool ho_is_any_bfloat16(PyArray_Descr *descr) {
    if (NPY_DTYPE(descr) == &ho_bfloat16_dtype) {
        return true;
    }
    if (PyDataType_ELSIZE(descr) != 2 || !descr->typeobj) {
        return false;
    }
    const char *dot = strrchr(descr->typeobj->tp_name, '.');
    return strcmp(dot ? dot + 1 : descr->typeobj->tp_name, "bfloat16") == 0;
}

static PyArray_Descr *default_descr(PyArray_DTypeMeta *Py_UNUSED(dtype)) {
    return (PyArray_Descr *)Py_NewRef(ho_bfloat16_descr());
}

static PyArray_Descr *ensure_canonical(PyArray_Descr *descr) {
    return PyDataType_ISNOTSWAPPED(descr) ? (PyArray_Descr *)Py_NewRef(descr)
                                          : PyArray_DescrNewByteorder(descr, NPY_NATIVE);
}

/* The smallest dtype that holds every value of both, with Python's scalars weak. */
static PyArray_DTypeMeta *common_dtype(PyArray_DTypeMeta *self, PyArray_DTypeMeta *other) {
    if (other == &PyArray_PyLongDType || other == &PyArray_PyFloatDType ||
        (other->singleton && ho_is_any_bfloat16(other->singleton))) {
        return NPY_DT_NewRef(self);
    }
    if (other == &PyArray_PyComplexDType) {
        return NPY_DT_NewRef(&PyArray_CFloatDType);
    }
    switch (other->type_num) {
    case NPY_BOOL:
    case NPY_BYTE:
    case NPY_UBYTE: return NPY_DT_NewRef(self);
    case NPY_HALF:
    case NPY_SHORT:
    case NPY_USHORT: return NPY_DT_NewRef(&PyArray_FloatDType);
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

/* A Python float, as for NumPy's own floats: this is what item() and tolist() give. */
static PyObject *get_item(PyArray_Descr *descr, char *data) {
    const uint16_t bits = ho_load_element(data, PyDataType_ISBYTESWAPPED(descr));
    return PyFloat_FromDouble(ho_element_value(bits));
}

static int set_item(PyArray_Descr *descr, PyObject *object, char *data) {
    uint16_t bits;
    double value;
    if (Py_IS_TYPE(object, &ho_scalar_type)) {
        bits = ((ho_scalar *)object)->bits;
        value = ho_element_value(bits);
    } else if (ho_object_to_double(object, &value) < 0 || ho_round_and_report(value, &bits) < 0) {
        return -1;
    }
    ho_note_element(data, value);
    ho_store_element(data, bits, PyDataType_ISBYTESWAPPED(descr));
    return 0;
}

/* In the legacy forms the array is NULL for a native element that stands alone. */
static PyArray_Descr *descr_of(void *array) {
    return array ? PyArray_DESCR((PyArrayObject *)array) : ho_bfloat16_descr();
}

static PyObject *legacy_get_item(void *data, void *array) {
    return get_item(descr_of(array), data);
}

static int legacy_set_item(PyObject *value, void *data, void *array) {
    return set_item(descr_of(array), value, data);
}

static int get_constant(PyArray_Descr *descr, int id, void *data) {
    static const struct {
        int id;
        npy_intp value;
    } constants[] = {
        {NPY_CONSTANT_zero, 0x0000},
        {NPY_CONSTANT_one, 0x3f80},
        {NPY_CONSTANT_maximum_finite, 0x7f7f},
        {NPY_CONSTANT_minimum_finite, 0xff7f},
        {NPY_CONSTANT_inf, 0x7f80},
        {NPY_CONSTANT_ninf, 0xff80},
        {NPY_CONSTANT_nan, 0x7fc0},
        {NPY_CONSTANT_finfo_radix, 0x4000},
        {NPY_CONSTANT_finfo_eps, 0x3c00},
        {NPY_CONSTANT_finfo_smallest_normal, 0x0080},
        {NPY_CONSTANT_finfo_smallest_subnormal, 0x0001},
        /* From here on they are integers, not bits. */
        {NPY_CONSTANT_finfo_nmant, 7},
        {NPY_CONSTANT_finfo_min_exp, -126},
        {NPY_CONSTANT_finfo_max_exp, 128},
        {NPY_CONSTANT_finfo_decimal_digits, 2},
    };
    for (size_t i = 0; i < HO_COUNT_OF(constants); i++) {
        if (constants[i].id != id) {
            continue;
        }
        if (id >= NPY_CONSTANT_finfo_nmant) {
            memcpy(data, &constants[i].value, sizeof(npy_intp));
        } else {
            ho_store_element(data, (uint16_t)constants[i].value, PyDataType_ISBYTESWAPPED(descr));
        }
        return 1;
    }
    return 0;
}

/* The other byte order is spelt as in __array_interface__. Both are keys of np.sctypeDict. */
static PyObject *name_or_swapped(PyObject *self, const char *format, const char *name) {
    PyArray_Descr *descr = (PyArray_Descr *)self;
    const char swapped[] = {descr->byteorder, descr->kind, '2', '\0'};
    return PyUnicode_FromFormat(format, PyDataType_ISBYTESWAPPED(descr) ? swapped : name);
}

static PyObject *descr_str(PyObject *self) { return name_or_swapped(self, "%s", "bfloat16"); }

static PyObject *descr_repr(PyObject *self) {
    return name_or_swapped(self, "dtype('%s')", FULL_NAME);
}

/* np.save writes this in the header, so it must be a name that no other package claims. */
static PyObject *descr_typestr(PyObject *self, void *Py_UNUSED(closure)) {
    return name_or_swapped(self, "%s", FULL_NAME);
}

static PyObject *descr_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *kwargs) {
    static char *no_keywords[] = {NULL};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, ":BFloat16DType", no_keywords)) {
        return NULL;
    }
    return Py_NewRef(ho_bfloat16_descr());
}

static PyGetSetDef descr_attributes[] = {
    {"str", descr_typestr, NULL, "The name that np.dtype and .npy files know this by.", NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyArray_DTypeMeta ho_bfloat16_dtype = {
    .super.ht_type =
        {
            .ob_base = {PyObject_HEAD_INIT(NULL) 0},
            .tp_name = "halfops._core.BFloat16DType",
            .tp_basicsize = sizeof(_PyArray_LegacyDescr),
            .tp_flags = Py_TPFLAGS_DEFAULT,
            .tp_new = descr_new,
            .tp_str = descr_str,
            .tp_getset = descr_attributes,
        },
};

static int register_dtype(void) {
    static PyArray_ArrFuncs functions = {.getitem = legacy_get_item, .setitem = legacy_set_item};
    ho_fill_array_functions(&functions);
    /* With kind 'f', readers of __array_interface__ would see float16; with 'V', pandas raises. */
    static PyArray_DescrProto proto = {
        .ob_base = {.ob_type = NULL},
        .typeobj = &ho_scalar_type,
        .kind = 'E',
        .type = 'y',
        .byteorder = '=',
        .elsize = 2,
        .alignment = 2,
        .f = &functions,
        .hash = -1,
    };
    Py_SET_TYPE(&proto, &PyArrayDescr_Type);
    /* NumPy's mark of a shared descriptor. Without it, unpickling a byte-swapped one would change
     * the byte order of every bfloat16 array in the process. */
    proto.fields = Py_None;
    PyType_Slot slots[] = {
        {LEGACY_PROTO_SLOT, &proto},
        {NPY_DT_default_descr, default_descr},
        {NPY_DT_ensure_canonical, ensure_canonical},
        {NPY_DT_common_dtype, common_dtype},
        {NPY_DT_getitem, get_item},
        {NPY_DT_setitem, set_item},
        {NPY_DT_get_constant, get_constant},
        {0, NULL},
    };
    PyArrayDTypeMeta_Spec spec = {
        .typeobj = &ho_scalar_type,
        .flags = NPY_DT_NUMERIC,
        .casts = ho_cast_specs(),
        .slots = slots,
    };
    if (PyArray_RUNTIME_VERSION >= NUMPY_2_5_API_VERSION) {
        return PyArrayInitDTypeMeta_FromSpec(&ho_bfloat16_dtype, &spec);
    }
    spec.slots++;
    return ho_register_on_numpy_2_4(&ho_bfloat16_dtype, &spec, &proto);
}

static PyMethodDef methods[] = {
    {"add_peer_casts", ho_add_peer_casts, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_dtype(PyObject *module) {
    PyTypeObject *type = (PyTypeObject *)&ho_bfloat16_dtype;
    Py_SET_TYPE(type, &PyArrayDTypeMeta_Type);
    type->tp_base = &PyArrayDescr_Type;
    if (ho_ready_scalar_type() < 0 || PyType_Ready(type) < 0) {
        return -1;
    }
    /* Set late, so that the class has no __repr__: arrays then print "dtype=bfloat16". */
    type->tp_repr = descr_repr;
    if (register_dtype() < 0 || ho_add_sort_methods() < 0 || ho_probe_dot() < 0 ||
        PyModule_AddType(module, type) < 0 || PyModule_AddFunctions(module, methods) < 0) {
        return -1;
    }
    ho_keep_python_scalars_weak(common_dtype);
    return PyModule_AddType(module, &ho_scalar_type);
}
