/* NumPy's float32 loops store each running value and load it again, which takes four times as long
 * as the arithmetic. Only a loop that names bfloat16 can stand in for them, and `accumulate` wants
 * three equal dtypes, so this one asks for its bfloat16 operand as float32. Whatever else comes to
 * it, such as np.sum or a float32 array plus a bfloat16 one, it hands to NumPy's own loop. */
#include "python/ufunc/cumulative.h"

#include "python/dtype/dtype.h"

enum { ADD, MULTIPLY, OPERATIONS };

/* Set at import. `index` is that of the float32 loop among the ufunc's own. */
static struct {
    const PyUFuncObject *ufunc;
    int index;
} served[OPERATIONS];

HO_INLINE int run(int operation, char *const *data, const npy_intp *count,
                  const npy_intp *strides) {
    const npy_intp length = *count, x_stride = strides[1], stride = strides[2];
    const npy_intp lead = (npy_intp)((uintptr_t)data[2] - (uintptr_t)data[0]);
    if (length == 0 || lead == 0 || lead != stride || lead != strides[0]) {
        const PyUFuncObject *ufunc = served[operation].ufunc;
        const int index = served[operation].index;
        ufunc->functions[index]((char **)data, count, strides, ufunc->data[index]);
        return 0;
    }
    const char *x = data[1];
    char *out = data[2];
    float total = *(const float *)data[0];
    for (npy_intp i = 0; i < length; i++) {
        const float next = *(const float *)(x + i * x_stride);
        total = operation == ADD ? total + next : total * next;
        *(float *)(out + i * stride) = total;
    }
    return 0;
}

static int add(PyArrayMethod_Context *Py_UNUSED(context), char *const *data, const npy_intp *count,
               const npy_intp *strides, NpyAuxData *Py_UNUSED(state)) {
    return run(ADD, data, count, strides);
}

static int multiply(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                    const npy_intp *count, const npy_intp *strides, NpyAuxData *Py_UNUSED(state)) {
    return run(MULTIPLY, data, count, strides);
}

static int get_initial(PyArrayMethod_Context *context, npy_bool Py_UNUSED(is_empty),
                       void *initial) {
    const float identity = context->caller == (const PyObject *)served[MULTIPLY].ufunc ? 1 : 0;
    memcpy(initial, &identity, sizeof identity);
    return 1;
}

static NPY_CASTING resolve(struct PyArrayMethodObject_tag *Py_UNUSED(method),
                           PyArray_DTypeMeta *const *Py_UNUSED(types),
                           PyArray_Descr *const *Py_UNUSED(given), PyArray_Descr **resolved,
                           npy_intp *Py_UNUSED(view_offset)) {
    for (int i = 0; i < 3; i++) {
        resolved[i] = PyArray_DescrFromType(NPY_FLOAT);
    }
    return NPY_NO_CASTING;
}

static int add_loop(PyObject *ufunc, int operation) {
    PyArray_DTypeMeta *types[] = {&PyArray_FloatDType, &ho_bfloat16_dtype, &PyArray_FloatDType};
    PyType_Slot slots[] = {{NPY_METH_strided_loop, operation == ADD ? add : multiply},
                           {NPY_METH_resolve_descriptors, resolve},
                           {NPY_METH_get_reduction_initial, get_initial},
                           {0, NULL}};
    PyArrayMethod_Spec spec = {"halfops_cumulative",    2,     1,    NPY_NO_CASTING,
                               NPY_METH_IS_REORDERABLE, types, slots};
    return PyUFunc_AddLoopFromSpec(ufunc, &spec);
}

/* NumPy does not promise to let a loop ask for a dtype that it was not made for, and no loop can be
 * taken back. So it is first tried on a ufunc of its own. 1 if NumPy takes it, 0 if not, or -1. */
static int numpy_takes_loop(int operation) {
    const npy_intp length = 1;
    PyObject *trial =
        PyUFunc_FromFuncAndData(NULL, NULL, NULL, 0, 2, 1, PyUFunc_None, "trial", "", 0);
    PyObject *x =
        trial && add_loop(trial, operation) == 0
            ? PyArray_Zeros(1, &length, (PyArray_Descr *)Py_NewRef(ho_bfloat16_descr()), 0)
            : NULL;
    PyObject *totals = x ? PyObject_CallMethod(trial, "accumulate", "Ois", x, 0, "float32") : NULL;
    int status = totals ? 1 : -1;
    if (!totals && PyErr_ExceptionMatches(PyExc_Exception) &&
        !PyErr_ExceptionMatches(PyExc_MemoryError)) {
        PyErr_Clear();
        status = 0;
    }
    Py_XDECREF(totals);
    Py_XDECREF(x);
    Py_XDECREF(trial);
    return status;
}

int ho_add_cumulative_loop(PyObject *ufunc) {
    static const char *const names[OPERATIONS] = {"add", "multiply"};
    static const char floats[] = {NPY_FLOAT, NPY_FLOAT, NPY_FLOAT};
    const PyUFuncObject *self = (PyUFuncObject *)ufunc;
    for (int operation = 0; operation < OPERATIONS; operation++) {
        for (int i = 0; strcmp(self->name, names[operation]) == 0 && i < self->ntypes; i++) {
            if (memcmp(self->types + sizeof floats * (size_t)i, floats, sizeof floats) == 0) {
                const int taken = numpy_takes_loop(operation);
                served[operation].ufunc = taken == 1 ? self : NULL;
                served[operation].index = i;
                return taken == 1 ? add_loop(ufunc, operation) : taken;
            }
        }
    }
    return 0;
}

bool ho_has_cumulative_loop(PyObject *ufunc) {
    const PyUFuncObject *self = (PyUFuncObject *)ufunc;
    return self == served[ADD].ufunc || self == served[MULTIPLY].ufunc;
}
