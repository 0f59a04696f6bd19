/* Gives NumPy's elementwise ufuncs their bfloat16 loops, from loops/ufunc_list.h. */
#include "python/ufunc/ufuncs.h"

#include <stdatomic.h>

#include "core/formats.h"
#include "loops/function_table.h"
#include "loops/running_totals.h"
#include "loops/ufunc_list.h"
#include "python/dtype/dtype.h"
#include "python/fp_flags.h"
#include "runtime/platform.h"

typedef struct {
    PyObject *ufunc; /* Owned for good. NULL in a free slot. */
    const ho_ufunc_row *row;
    const ho_reducer *reducer;
    ho_loop loop;
    _Atomic(ho_function_table *) table; /* Made on first use, and kept. */
} registration;

/* A hash table by ufunc. Only the function tables change after import. */
enum { REGISTRY_SLOTS = 256 };
static registration registry[REGISTRY_SLOTS];

/* ldexp has two loops, which the size of the second operand tells apart. */
static registration *find_slot(PyObject *ufunc, npy_intp second_size) {
    size_t i = (size_t)((uintptr_t)ufunc * 0x9e3779b97f4a7c15u >> 32) % REGISTRY_SLOTS;
    while (registry[i].ufunc &&
           (registry[i].ufunc != ufunc || registry[i].loop.sizes[1] != second_size)) {
        i = (i + 1) % REGISTRY_SLOTS;
    }
    return &registry[i];
}

static registration *find_registration(const PyArrayMethod_Context *context) {
    registration *entry = find_slot(context->caller, PyDataType_ELSIZE(context->descriptors[1]));
    if (!entry->ufunc) {
        PyErr_SetString(PyExc_TypeError,
                        "a bfloat16 loop runs only in the ufunc that it was made for");
        return NULL;
    }
    return entry;
}

/* The state of one call of a ufunc. */
typedef struct {
    NpyAuxData base;
    ho_loop loop;
    const ho_reducer *reducer;
    /* If set, an output that is also the first input is being reduced into. Otherwise that may be
     * `a += b`, which must round. */
    bool reducing;
    ho_totals totals;
} ufunc_call;

/* NumPy does not tell a loop that it serves a reduction, but two things show it, on the same thread
 * just before get_loop: only a reduction asks for an initial value, and only a reduction reads an
 * output that NumPy has allocated itself. */
static _Thread_local bool next_call_may_reduce;

/* Set at import if this NumPy does not give those signs. */
static bool signs_are_missing;
#define NO_RUNNING_TOTALS                                                                          \
    "this NumPy does not show halfops which calls are reductions, so a total in bfloat16 would "   \
    "be "                                                                                          \
    "rounded at each step; reduce without dtype=bfloat16 or a bfloat16 out=, and convert the "     \
    "result"

static void free_call(NpyAuxData *data) {
    ho_totals_clear(&((ufunc_call *)data)->totals);
    PyMem_RawFree(data);
}

static NpyAuxData *clone_call(NpyAuxData *data) {
    ufunc_call *copy = PyMem_RawMalloc(sizeof *copy);
    if (copy) {
        *copy = *(ufunc_call *)data;
        copy->totals = (ho_totals){0};
    }
    return (NpyAuxData *)copy;
}

static int run_elementwise(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                           const npy_intp *count, const npy_intp *strides, NpyAuxData *state) {
    return ho_numpy_loop(&((ufunc_call *)state)->loop, data, strides, *count);
}

static int run_with_reducer(PyArrayMethod_Context *context, char *const *data,
                            const npy_intp *count, const npy_intp *strides, NpyAuxData *state) {
    ufunc_call *call = (ufunc_call *)state;
    const npy_intp lead = (npy_intp)((uintptr_t)data[2] - (uintptr_t)data[0]);
    const bool chained = strides[0] == strides[2] && lead == strides[0] && *count > 1;
    unsigned flags;
    if (chained && lead != 0) {
        flags =
            ho_reducer_accumulate(call->reducer, data[0], strides[0], data[1], strides[1], *count);
    } else if (chained || (lead == 0 && call->reducing && call->reducer->step)) {
        flags = ho_reducer_reduce(call->reducer, &call->totals, data[2], strides[2], data[1],
                                  strides[1], *count);
    } else {
        return run_elementwise(context, data, count, strides, state);
    }
    if (flags & HO_REDUCER_NO_MEMORY) {
        const PyGILState_STATE gil = PyGILState_Ensure();
        PyErr_NoMemory();
        PyGILState_Release(gil);
        return -1;
    }
    ho_raise_fp_flags(flags);
    return 0;
}

/* `at` on one dimension: data[0][data[1][i]] takes in data[2][i]. strides[3] is the dimension. */
static int run_indexed(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                       const npy_intp *strides, NpyAuxData *Py_UNUSED(state)) {
    const registration *entry = find_registration(context);
    if (!entry) {
        return -1;
    }
    unsigned flags = 0;
    const ho_fp_state saved = ho_fp_enter();
    for (npy_intp i = 0; i < *count; i++) {
        const npy_intp index = *(const npy_intp *)(data[1] + i * strides[1]);
        char *const target = data[0] + (index < 0 ? index + strides[3] : index) * strides[0];
        char *const operands[] = {target, data[2] + i * strides[2], target};
        flags |= entry->loop.kernel(operands, 1, entry->row);
    }
    ho_fp_leave(saved);
    ho_raise_fp_flags(flags);
    return 0;
}

/* Threads that get here together each make the table, and one is kept. NULL without memory. */
static const ho_function_table *table_of(registration *entry) {
    ho_function_table *table = atomic_load(&entry->table);
    if (!table) {
        ho_function_table *made = ho_table_from_formula(entry->row->formula);
        if (atomic_compare_exchange_strong(&entry->table, &table, made)) {
            return made;
        }
        free(made);
    }
    return table;
}

static int get_loop(PyArrayMethod_Context *context, int Py_UNUSED(aligned),
                    int Py_UNUSED(move_references), const npy_intp *Py_UNUSED(strides),
                    PyArrayMethod_StridedLoop **loop, NpyAuxData **state,
                    NPY_ARRAYMETHOD_FLAGS *flags) {
    registration *entry = find_registration(context);
    if (!entry) {
        return -1;
    }
    const void *kernel_context = entry->row->formula ? (const void *)table_of(entry) : entry->row;
    ufunc_call *call = kernel_context ? PyMem_RawMalloc(sizeof *call) : NULL;
    if (!call) {
        PyErr_NoMemory();
        return -1;
    }
    call->base = (NpyAuxData){.free = free_call, .clone = clone_call};
    call->loop = entry->loop;
    call->loop.context = kernel_context;
    if (entry->row->formula) {
        call->loop.nanoseconds = ho_table_nanoseconds(kernel_context);
    }
    call->reducer = entry->reducer;
    call->reducing = entry->reducer && next_call_may_reduce && !signs_are_missing;
    call->totals = (ho_totals){0};
    *state = &call->base;
    *loop = entry->reducer ? run_with_reducer : run_elementwise;
    *flags = 0;
    return 0;
}

static NPY_CASTING resolve_reducer(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                                   PyArray_DTypeMeta *const *Py_UNUSED(types),
                                   PyArray_Descr *const *given, PyArray_Descr **resolved,
                                   npy_intp *Py_UNUSED(view_offset)) {
    next_call_may_reduce = !given[2];
    for (int i = 0; i < 3; i++) {
        resolved[i] = (PyArray_Descr *)Py_NewRef(ho_bfloat16_descr());
    }
    return NPY_NO_CASTING;
}

static int get_initial(PyArrayMethod_Context *context, npy_bool Py_UNUSED(is_empty),
                       void *initial) {
    const registration *entry = find_registration(context);
    if (!entry) {
        return -1;
    }
    if (signs_are_missing && entry->reducer->step) {
        PyErr_SetString(PyExc_NotImplementedError, NO_RUNNING_TOTALS);
        return -1;
    }
    next_call_may_reduce = true;
    const uint16_t bits = ho_bf16_from_f32(entry->reducer->identity);
    memcpy(initial, &bits, sizeof bits);
    return !isnan(entry->reducer->identity);
}

PyObject *ho_numpy_ufunc(const char *name) {
    /* Only `clip` and `_ones_like` need the private module. */
    static const char *const modules[] = {"numpy", "numpy._core.umath"};
    for (size_t i = 0; i < HO_COUNT_OF(modules); i++) {
        PyObject *module = PyImport_ImportModule(modules[i]);
        PyObject *ufunc = module ? PyObject_GetAttrString(module, name) : NULL;
        Py_XDECREF(module);
        if (ufunc && PyObject_TypeCheck(ufunc, &PyUFunc_Type)) {
            return ufunc;
        }
        if (!ufunc && !PyErr_ExceptionMatches(module ? PyExc_AttributeError : PyExc_ImportError)) {
            return NULL;
        }
        Py_XDECREF(ufunc);
        PyErr_Clear();
    }
    return PyErr_Format(PyExc_ImportError, "this NumPy has no ufunc named %s", name);
}

static PyArray_DTypeMeta *dtype_of_letter(char letter) {
    switch (letter) {
    case '?': return &PyArray_BoolDType;
    case 'e': return &PyArray_HalfDType;
    case 'f': return &PyArray_FloatDType;
    case 'i': return &PyArray_IntDType;
    case 'q': return &PyArray_Int64DType;
    default: return &ho_bfloat16_dtype;
    }
}

static PyArray_DTypeMeta *operand_dtype(const PyUFuncObject *ufunc, const char *types, int i) {
    return dtype_of_letter(types[i < ufunc->nin ? i : i + 2]);
}

int ho_add_loop(PyObject *ufunc, const char *types, NPY_ARRAYMETHOD_FLAGS flags,
                PyType_Slot *slots) {
    const PyUFuncObject *self = (PyUFuncObject *)ufunc;
    PyArray_DTypeMeta *dtypes[HO_LOOP_OPERANDS];
    for (int i = 0; i < self->nargs; i++) {
        dtypes[i] = operand_dtype(self, types, i);
    }
    PyArrayMethod_Spec spec = {self->name, self->nin, self->nout, NPY_NO_CASTING,
                               flags,      dtypes,    slots};
    return PyUFunc_AddLoopFromSpec(ufunc, &spec);
}

static int register_row(const ho_ufunc_row *row) {
    PyObject *ufunc = ho_numpy_ufunc(row->name);
    if (!ufunc) {
        if (!PyErr_ExceptionMatches(PyExc_ImportError)) {
            return -1;
        }
        /* If NumPy has only moved it, it runs its float32 loop. */
        PyErr_Clear();
        return 0;
    }
    const PyUFuncObject *self = (PyUFuncObject *)ufunc;
    ho_loop loop = {.kernel = row->kernel,
                    .inputs = self->nin,
                    .outputs = self->nout,
                    .nanoseconds = row->nanoseconds,
                    .integer_only = row->integer_only};
    for (int i = 0; i < self->nargs; i++) {
        loop.sizes[i] = (int)PyDataType_ELSIZE(operand_dtype(self, row->types, i)->singleton);
    }
    const ho_reducer *reducer = ho_find_reducer(row->name);
    registration *entry = find_slot(ufunc, loop.sizes[1]);
    entry->ufunc = ufunc;
    entry->row = row;
    entry->reducer = reducer;
    entry->loop = loop;

    PyType_Slot slots[5] = {{NPY_METH_get_loop, get_loop}};
    if (reducer) {
        slots[1] = (PyType_Slot){NPY_METH_resolve_descriptors, resolve_reducer};
        slots[2] = (PyType_Slot){NPY_METH_get_reduction_initial, get_initial};
        slots[3] = (PyType_Slot){NPY_METH_contiguous_indexed_loop, run_indexed};
    }
    const NPY_ARRAYMETHOD_FLAGS flags =
        reducer && reducer->reorderable ? NPY_METH_IS_REORDERABLE : 0;
    return ho_add_loop(ufunc, row->types, flags, slots) < 0 ? -1
                                                            : ho_add_promoters(ufunc, row->types);
}

/* Takes over the result of a sum. 1 if its first element is 258, 0 if not, or -1. */
static int is_258(PyObject *totals) {
    PyObject *first = totals ? PySequence_GetItem(totals, 0) : NULL;
    const double value = first ? PyFloat_AsDouble(first) : -1;
    Py_XDECREF(first);
    Py_XDECREF(totals);
    return PyErr_Occurred() ? -1 : value == 258;
}

/* The signs are not documented, so each is tried on a sum that rounding would leave at 256. All is
 * done twice, since NumPy may keep an answer and not ask again. */
static int probe_reductions(void) {
    PyObject *numpy = PyImport_ImportModule("numpy"), *descr = (PyObject *)ho_bfloat16_descr();
    PyObject *x =
        numpy ? PyObject_CallMethod(numpy, "array", "[[ii][ii][ii]]O", 256, 256, 1, 1, 1, 1, descr)
              : NULL;
    PyObject *out = x ? PyObject_CallMethod(numpy, "zeros", "iO", 2, descr) : NULL;
    int status = out ? 1 : -1;
    for (int i = 0; i < 2 && status == 1; i++) {
        /* With initial=0, only the allocated output shows it. */
        status = is_258(PyObject_CallMethod(numpy, "sum", "OiOOii", x, 0, descr, Py_None, 0, 0));
        if (status == 1) {
            next_call_may_reduce = false;
            status = is_258(PyObject_CallMethod(numpy, "sum", "OiOO", x, 0, descr, out));
        }
        /* And no sign may be left over for `a += b`. */
        if (status == 1) {
            PyObject *same = PyNumber_InPlaceAdd(out, out);
            status = same ? !next_call_may_reduce : -1;
            Py_XDECREF(same);
        }
    }
    Py_XDECREF(out);
    Py_XDECREF(x);
    Py_XDECREF(numpy);
    signs_are_missing = status != 1;
    return status < 0 ? -1 : status ? 0 : PyErr_WarnEx(PyExc_RuntimeWarning, NO_RUNNING_TOTALS, 1);
}

int ho_init_ufuncs(PyObject *Py_UNUSED(module)) {
    for (size_t i = 0; i < ho_ufunc_row_count; i++) {
        if (register_row(&ho_ufunc_rows[i]) < 0) {
            return -1;
        }
    }
    return probe_reductions();
}
