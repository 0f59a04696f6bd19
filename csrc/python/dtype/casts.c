/* Casts between bfloat16 and the numeric dtypes, and the list of all casts. */
#include "python/dtype/casts.h"

#include "python/dtype/array_functions.h"
#include "python/dtype/casts_text.h"
#include "python/dtype/dot.h"
#include "python/dtype/element.h"
#include "python/fp_flags.h"
#include "runtime/dispatch.h"

/* Beside the HO_FP_* flags: some value is not what it was. It fails casting="same_value". */
enum { CHANGED = 1 << 8 };

/* Each source becomes a float32 rounded to odd, so that this is its only rounding to nearest. */
static inline uint16_t narrow(float odd, unsigned *flags) {
    const uint32_t size = ho_f32_bits(odd) & 0x7fffffff;
    const unsigned exception = size < 0x00800000    ? HO_FP_UNDERFLOW
                               : size >= 0x7f7f8000 ? HO_FP_OVERFLOW
                                                    : 0;
    *flags |= size & 0xffff && size < 0x7f800000 ? CHANGED | exception : 0;
    return ho_bf16_from_f32(odd);
}

static inline float odd_from_unsigned(uint64_t value) {
    return ho_f32_round_to_odd(
        (double)(value >> 53 ? (value | ((value & 0x7ff) + 0x7ff)) >> 11 << 11 : value));
}

static inline float odd_from_signed(int64_t value) {
    const float size = odd_from_unsigned(value < 0 ? -(uint64_t)value : (uint64_t)value);
    return value < 0 ? -size : size;
}

static inline float odd_from_long_double(long double value) {
    const double nearest = (double)value;
    uint64_t bits = ho_f64_bits(nearest);
    if (nearest != value && !isnan(nearest) && !(bits & 1)) {
        bits = fabsl(value) > fabs(nearest) ? bits + 1 : bits - 1;
    }
    return ho_f32_round_to_odd(ho_f64_from_bits(bits));
}

/* Truncates, and wraps to the target's width as NumPy's casts do. NaN and whatever lies outside
 * [-lowest, end) is invalid, and gives -lowest. */
static inline uint64_t truncate_within(float value, float lowest, float end, unsigned *flags) {
    if (!(value >= -lowest && value < end)) {
        *flags |= HO_FP_INVALID;
        value = -lowest;
    }
    return value < 0x1p63f ? (uint64_t)(int64_t)value : (uint64_t)value;
}

/* Defines from_NAME and to_NAME for an element of `parts` values of a type, the first the real one.
 * `to_odd` is an expression in that value x; `widen` and `back`, in the float x and the result y.
 */
#define CAST_KERNELS(name, type, parts, to_odd, widen, back)                                       \
    static unsigned from_##name(const void *in, void *out, int64_t count) {                        \
        unsigned flags = 0;                                                                        \
        for (int64_t i = 0; i < count; i++) {                                                      \
            type element[2] = {0};                                                                 \
            memcpy(element, (const char *)in + i * (parts) * sizeof(type),                         \
                   (parts) * sizeof(type));                                                        \
            const type x = element[0];                                                             \
            flags |= element[1] != 0 ? CHANGED : 0;                                                \
            ho_store_element((char *)out + 2 * i, narrow(to_odd, &flags), false);                  \
        }                                                                                          \
        return flags;                                                                              \
    }                                                                                              \
    static unsigned to_##name(const void *in, void *out, int64_t count) {                          \
        unsigned flags = 0;                                                                        \
        for (int64_t i = 0; i < count; i++) {                                                      \
            const float x = ho_bf16_to_f32(ho_load_element((const char *)in + 2 * i, false));      \
            const type y = (type)(widen), element[2] = {y};                                        \
            flags |= (float)(back) == x || (isnan(x) && isnan((float)(back))) ? 0 : CHANGED;       \
            memcpy((char *)out + i * (parts) * sizeof(type), element, (parts) * sizeof(type));     \
        }                                                                                          \
        return flags;                                                                              \
    }
#define INTEGER_KERNELS(name, type, to_odd, lowest, end)                                           \
    CAST_KERNELS(name, type, 1, to_odd, truncate_within(x, lowest, end, &flags), y)

CAST_KERNELS(bool, uint8_t, 1, x != 0, x != 0, y)
INTEGER_KERNELS(int8, int8_t, x, 0x1p31f, 0x1p31f)
INTEGER_KERNELS(uint8, uint8_t, x, 0x1p31f, 0x1p31f)
INTEGER_KERNELS(int16, int16_t, x, 0x1p31f, 0x1p31f)
INTEGER_KERNELS(uint16, uint16_t, x, 0x1p31f, 0x1p31f)
INTEGER_KERNELS(int32, int32_t, ho_f32_round_to_odd(x), 0x1p31f, 0x1p31f)
INTEGER_KERNELS(uint32, uint32_t, ho_f32_round_to_odd(x), 0x1p31f, 0x1p32f)
INTEGER_KERNELS(int64, int64_t, odd_from_signed(x), 0x1p63f, 0x1p63f)
INTEGER_KERNELS(uint64, uint64_t, odd_from_unsigned(x), 0x1p63f, 0x1p64f)
CAST_KERNELS(float16, uint16_t, 1, ho_f16_to_f32(x), ho_f16_from_f32(x), ho_f16_to_f32(y))
CAST_KERNELS(float32, float, 1, x, x, y)
CAST_KERNELS(float64, double, 1, ho_f32_round_to_odd(x), x, y)
CAST_KERNELS(longdouble, long double, 1, odd_from_long_double(x), (double)x, y)
CAST_KERNELS(complex64, float, 2, x, x, y)
CAST_KERNELS(complex128, double, 2, ho_f32_round_to_odd(x), x, y)
CAST_KERNELS(clongdouble, long double, 2, odd_from_long_double(x), (double)x, y)

/* Returns HO_FP_* flags and CHANGED. */
typedef unsigned (*cast_kernel)(const void *in, void *out, int64_t count);

/* The casts of the dtype with this kind and size: to bfloat16 first, then from it. */
typedef struct {
    char kind;
    int size;
    NPY_CASTING safety[2];
    cast_kernel kernels[2];
} numeric_cast;

#define ROW(name, kind, size, to_bfloat16, from_bfloat16)                                          \
    {                                                                                              \
        kind, size, {NPY_##to_bfloat16##_CASTING, NPY_##from_bfloat16##_CASTING}, {                \
            from_##name, to_##name                                                                 \
        }                                                                                          \
    }

static const numeric_cast numeric_casts[] = {
    ROW(bool, 'b', 1, SAFE, UNSAFE),
    ROW(int8, 'i', 1, SAFE, UNSAFE),
    ROW(uint8, 'u', 1, SAFE, UNSAFE),
    ROW(int16, 'i', 2, SAME_KIND, UNSAFE),
    ROW(uint16, 'u', 2, SAME_KIND, UNSAFE),
    ROW(int32, 'i', 4, SAME_KIND, UNSAFE),
    ROW(uint32, 'u', 4, SAME_KIND, UNSAFE),
    ROW(int64, 'i', 8, SAME_KIND, UNSAFE),
    ROW(uint64, 'u', 8, SAME_KIND, UNSAFE),
    ROW(float16, 'f', 2, SAME_KIND, SAME_KIND),
    ROW(float32, 'f', 4, SAME_KIND, SAFE),
    ROW(float64, 'f', 8, SAME_KIND, SAFE),
    ROW(longdouble, 'f', sizeof(long double), SAME_KIND, SAFE),
    ROW(complex64, 'c', 8, UNSAFE, SAFE),
    ROW(complex128, 'c', 16, UNSAFE, SAFE),
    ROW(clongdouble, 'c', 2 * sizeof(long double), UNSAFE, SAFE),
};

/* By type number. Filled before any cast is registered. */
static const numeric_cast *cast_of_type[NPY_NTYPES_LEGACY];

static unsigned run_kernel(char *const *data, int64_t count, const void *kernel) {
    return (*(const cast_kernel *)kernel)(data[0], data[1], count);
}

static unsigned run_vector_kernel(char *const *data, int64_t count, const void *cast) {
    return ho_cpu()->cast(cast, &(ho_block){.data = {data[1], data[0]}, .count = count});
}

static int cast_numbers(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                        const npy_intp *strides, NpyAuxData *Py_UNUSED(auxdata)) {
    const bool from_ours = PyTypeNum_ISUSERDEF(context->descriptors[0]->type_num);
    const numeric_cast *cast = cast_of_type[context->descriptors[from_ours]->type_num];
    const bool same_value = context->flags & NPY_SAME_VALUE_CONTEXT_FLAG;
    ho_loop loop = {run_kernel, &cast->kernels[from_ours], 1, 1, {2, 2}, .nanoseconds = 1.5f};
    loop.sizes[from_ours] = cast->size;
    const ho_format ours = ho_dtype_of(context->descriptors[!from_ours])->format;
    ho_cast floats = {.from = ours, .to = ours, .reports = true};
    if (cast->kind == 'f' && cast->size <= 8 && !same_value) {
        const ho_format format = cast->size == 2 ? HO_F16 : cast->size == 4 ? HO_F32 : HO_F64;
        *(from_ours ? &floats.to : &floats.from) = format;
        loop.kernel = run_vector_kernel;
        loop.context = &floats;
        loop.nanoseconds = format == HO_F32 ? 0.1f : 0.25f;
    }
    const unsigned flags = ho_loop_run(&loop, data, strides, *count);
    if (same_value && flags & CHANGED) {
        const PyGILState_STATE state = PyGILState_Ensure();
        PyErr_Format(PyExc_ValueError, "could not cast 'same_value' %S to %S",
                     context->descriptors[0], context->descriptors[1]);
        PyGILState_Release(state);
        return -1;
    }
    ho_raise_fp_flags(flags & ~(unsigned)CHANGED);
    return 0;
}

/* Warns once for a whole cast, as NumPy does. */
static int get_complex_loop(PyArrayMethod_Context *Py_UNUSED(context), int Py_UNUSED(aligned),
                            int Py_UNUSED(move_references), const npy_intp *Py_UNUSED(strides),
                            PyArrayMethod_StridedLoop **loop, NpyAuxData **auxdata,
                            NPY_ARRAYMETHOD_FLAGS *flags) {
    *loop = cast_numbers;
    *auxdata = NULL;
    *flags = 0;
    PyObject *module = PyImport_ImportModule("numpy.exceptions");
    PyObject *category = module ? PyObject_GetAttrString(module, "ComplexWarning") : NULL;
    const char *message = "Casting complex values to real discards the imaginary part";
    const int status = category ? PyErr_WarnEx(category, message, 1) : -1;
    Py_XDECREF(module);
    Py_XDECREF(category);
    return status;
}

static NPY_CASTING resolve_copy(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                                PyArray_DTypeMeta *const *dtypes, PyArray_Descr *const *given,
                                PyArray_Descr **loop, npy_intp *view_offset) {
    ho_forget_dot_operands();
    loop[0] = (PyArray_Descr *)Py_NewRef(given[0]);
    loop[1] = (PyArray_Descr *)Py_NewRef(given[1] ? given[1] : dtypes[1]->singleton);
    if (PyDataType_ISNOTSWAPPED(loop[0]) != PyDataType_ISNOTSWAPPED(loop[1])) {
        return NPY_EQUIV_CASTING | NPY_SAME_VALUE_CASTING_FLAG;
    }
    *view_offset = 0;
    return NPY_NO_CASTING | NPY_SAME_VALUE_CASTING_FLAG;
}

static int copy(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                const npy_intp *strides, NpyAuxData *Py_UNUSED(auxdata)) {
    const bool swap = PyDataType_ISNOTSWAPPED(context->descriptors[0]) !=
                      PyDataType_ISNOTSWAPPED(context->descriptors[1]);
    ho_copy_elements(data[1], strides[1], data[0], strides[0], *count, swap, NULL);
    return 0;
}

/* A NULL dtype stands for ours. The loops that need no GIL take any alignment. */
static void add_cast(ho_cast_list *list, PyArray_DTypeMeta *from, PyArray_DTypeMeta *to, int safety,
                     int flags, PyArrayMethod_StridedLoop *loop, PyType_Slot extra) {
    struct ho_cast_storage *cast = &list->storage[list->count];
    *cast = (struct ho_cast_storage){
        .spec = {"halfops_cast", 1, 1, safety, flags, cast->dtypes, cast->slots},
        .dtypes = {from, to},
        .slots = {{NPY_METH_strided_loop, loop}, extra},
    };
    if (!(flags & NPY_METH_REQUIRES_PYAPI)) {
        cast->spec.flags |= NPY_METH_SUPPORTS_UNALIGNED;
        cast->slots[extra.slot ? 2 : 1] = (PyType_Slot){NPY_METH_unaligned_strided_loop, loop};
    }
    list->specs[list->count++] = &cast->spec;
}

static void add_numeric_casts(ho_cast_list *list, PyArray_Descr *descr) {
    const numeric_cast *cast = numeric_casts;
    while (cast->kind != descr->kind || cast->size != PyDataType_ELSIZE(descr)) {
        cast++;
    }
    cast_of_type[descr->type_num] = cast;
    const PyType_Slot none = {0, NULL}, warning = {NPY_METH_get_loop, get_complex_loop};
    add_cast(list, NPY_DTYPE(descr), NULL, cast->safety[0] | NPY_SAME_VALUE_CASTING_FLAG, 0,
             cast_numbers, cast->kind == 'c' ? warning : none);
    add_cast(list, NULL, NPY_DTYPE(descr), cast->safety[1] | NPY_SAME_VALUE_CASTING_FLAG, 0,
             cast_numbers, none);
}

void ho_list_casts(ho_cast_list *list) {
    /* With no safety stated, NumPy asks resolve_copy every time, which dot.c depends on. */
    add_cast(list, NULL, NULL, -1, NPY_METH_NO_FLOATINGPOINT_ERRORS, copy,
             (PyType_Slot){NPY_METH_resolve_descriptors, resolve_copy});
    for (int type = 0; type < NPY_NTYPES_LEGACY; type++) {
        if (PyTypeNum_ISNUMBER(type)) {
            PyArray_Descr *descr = PyArray_DescrFromType(type);
            add_numeric_casts(list, descr);
            Py_DECREF(descr);
        }
    }
    PyArray_DTypeMeta *const texts[] = {&PyArray_BytesDType, &PyArray_UnicodeDType,
                                        &PyArray_StringDType};
    const int flags = NPY_METH_REQUIRES_PYAPI | NPY_METH_NO_FLOATINGPOINT_ERRORS;
    for (size_t i = 0; i < HO_COUNT_OF(texts); i++) {
        add_cast(list, NULL, texts[i], NPY_SAME_KIND_CASTING, flags, ho_cast_to_text,
                 (PyType_Slot){NPY_METH_resolve_descriptors, ho_resolve_to_text});
        add_cast(list, texts[i], NULL, NPY_UNSAFE_CASTING, flags, ho_cast_from_text,
                 (PyType_Slot){NPY_METH_resolve_descriptors, ho_resolve_from_text});
    }
}

static void copy_bits(void *from, void *to, npy_intp count, void *Py_UNUSED(from_array),
                      void *Py_UNUSED(to_array)) {
    memmove(to, from, 2 * (size_t)count);
}

/* Once both dtypes exist, only the legacy interface can add a cast between them. */
PyObject *ho_add_peer_casts(PyObject *Py_UNUSED(module), PyObject *descr) {
    PyArray_Descr *theirs = (PyArray_Descr *)descr;
    const ho_dtype *ours = PyArray_DescrCheck(descr) ? ho_find_dtype(theirs) : NULL;
    if (!ours || !PyTypeNum_ISUSERDEF(theirs->type_num) || ours->meta == NPY_DTYPE(theirs)) {
        Py_RETURN_FALSE;
    }
    PyArray_Descr *const pair[] = {ours->meta->singleton, theirs};
    for (int from = 0; from < 2; from++) {
        const int to = pair[!from]->type_num;
        if (PyArray_RegisterCastFunc(pair[from], to, copy_bits) < 0 ||
            PyArray_RegisterCanCast(pair[from], to, NPY_NOSCALAR) < 0) {
            return NULL;
        }
    }
    Py_RETURN_TRUE;
}
