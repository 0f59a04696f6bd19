/* Casts between bfloat16 and NumPy's numeric dtypes. */
#include "python/dtype_parts.h"

#define LOOP(name, From, To, expression)                                                           \
    static int name(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,                  \
                    const npy_intp *count, const npy_intp *strides, NpyAuxData *Py_UNUSED(aux)) {  \
        for (npy_intp i = 0; i < *count; i++) {                                                    \
            const From x = *(From *)(data[0] + i * strides[0]);                                    \
            *(To *)(data[1] + i * strides[1]) = expression;                                        \
        }                                                                                          \
        return 0;                                                                                  \
    }
#define REAL(name, type)                                                                           \
    LOOP(from_##name, type, uint16_t, ho_bf16_from_f64((double)x))                                 \
    LOOP(to_##name, uint16_t, type, (type)ho_bf16_to_f32(x))

REAL(Bool, bool)
REAL(Byte, npy_byte)
REAL(UByte, npy_ubyte)
REAL(Short, npy_short)
REAL(UShort, npy_ushort)
REAL(Int, npy_int)
REAL(UInt, npy_uint)
REAL(Long, npy_long)
REAL(ULong, npy_ulong)
REAL(LongLong, npy_longlong)
REAL(ULongLong, npy_ulonglong)
REAL(Float, float)
REAL(Double, double)
REAL(LongDouble, long double)
REAL(CFloat, npy_cfloat)
REAL(CDouble, npy_cdouble)
REAL(CLongDouble, npy_clongdouble)
LOOP(from_Half, uint16_t, uint16_t, ho_bf16_from_f32(ho_f16_to_f32(x)))
LOOP(to_Half, uint16_t, uint16_t, ho_f16_from_f32(ho_bf16_to_f32(x)))

static NPY_CASTING resolve_copy(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                                PyArray_DTypeMeta *const *Py_UNUSED(dtypes),
                                PyArray_Descr *const *given, PyArray_Descr **loop,
                                npy_intp *view_offset) {
    loop[0] = (PyArray_Descr *)Py_NewRef(given[0]);
    loop[1] = (PyArray_Descr *)Py_NewRef(given[1] ? given[1] : ho_bfloat16_descr());
    if (PyDataType_ISNOTSWAPPED(loop[0]) != PyDataType_ISNOTSWAPPED(loop[1])) {
        return NPY_EQUIV_CASTING;
    }
    *view_offset = 0;
    return NPY_NO_CASTING;
}

static int copy(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                const npy_intp *strides, NpyAuxData *Py_UNUSED(aux)) {
    const bool swap = PyDataType_ISNOTSWAPPED(context->descriptors[0]) !=
                      PyDataType_ISNOTSWAPPED(context->descriptors[1]);
    for (npy_intp i = 0; i < *count; i++) {
        ho_store_element(data[1] + i * strides[1], ho_load_element(data[0] + i * strides[0], swap),
                         false);
    }
    return 0;
}

PyArrayMethod_Spec **ho_cast_specs(void) {
#define ROW(name, from, to)                                                                        \
    {                                                                                              \
        &PyArray_##name##DType, {from_##name, to_##name}, {                                        \
            NPY_##from##_CASTING, NPY_##to##_CASTING                                               \
        }                                                                                          \
    }
    const struct {
        PyArray_DTypeMeta *other;
        PyArrayMethod_StridedLoop *loops[2];
        NPY_CASTING safety[2];
    } rows[] = {
        ROW(Bool, SAFE, UNSAFE),           ROW(Byte, SAFE, UNSAFE),
        ROW(UByte, SAFE, UNSAFE),          ROW(Short, SAME_KIND, UNSAFE),
        ROW(UShort, SAME_KIND, UNSAFE),    ROW(Int, SAME_KIND, UNSAFE),
        ROW(UInt, SAME_KIND, UNSAFE),      ROW(Long, SAME_KIND, UNSAFE),
        ROW(ULong, SAME_KIND, UNSAFE),     ROW(LongLong, SAME_KIND, UNSAFE),
        ROW(ULongLong, SAME_KIND, UNSAFE), ROW(Half, SAME_KIND, SAME_KIND),
        ROW(Float, SAME_KIND, SAFE),       ROW(Double, SAME_KIND, SAFE),
        ROW(LongDouble, SAME_KIND, SAFE),  ROW(CFloat, UNSAFE, SAFE),
        ROW(CDouble, UNSAFE, SAFE),        ROW(CLongDouble, UNSAFE, SAFE),
    };
    enum { COUNT = 2 * HO_COUNT_OF(rows) };
    static PyArray_DTypeMeta *dtypes[COUNT + 1][2];
    static PyType_Slot slots[COUNT][2];
    static PyType_Slot copy_slots[] = {{NPY_METH_resolve_descriptors, resolve_copy},
                                       {NPY_METH_strided_loop, copy},
                                       {NPY_METH_unaligned_strided_loop, copy},
                                       {0, NULL}};
    static PyArrayMethod_Spec specs[COUNT + 1], *list[COUNT + 2];
    for (int i = 0; i < COUNT; i++) {
        dtypes[i][i % 2] = rows[i / 2].other;
        slots[i][0] = (PyType_Slot){NPY_METH_strided_loop, rows[i / 2].loops[i % 2]};
        specs[i] = (PyArrayMethod_Spec){"bfloat16_cast", 1,       1, rows[i / 2].safety[i % 2], 0,
                                        dtypes[i],       slots[i]};
        list[i] = &specs[i];
    }
    specs[COUNT] =
        (PyArrayMethod_Spec){"bfloat16_copy",
                             1,
                             1,
                             NPY_EQUIV_CASTING,
                             NPY_METH_SUPPORTS_UNALIGNED | NPY_METH_NO_FLOATINGPOINT_ERRORS,
                             dtypes[COUNT],
                             copy_slots};
    list[COUNT] = &specs[COUNT];
    return list;
}
