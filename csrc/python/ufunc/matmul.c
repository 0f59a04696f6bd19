/* The bfloat16 loops of matmul, matvec, vecmat and vecdot. The BLAS for large products is
 * NumPy's float32 matmul. */
#include "python/ufunc/ufuncs.h"

#include "cpu/product_tiles.h"
#include "python/fp_flags.h"

/* np.matmul under np.errstate(all="ignore"). Owned for good. */
static PyObject *quiet_matmul;

/* The context of the BLAS callbacks, which are called without the GIL. */
typedef struct {
    PyThreadState *thread;
    PyObject *memory; /* owned */
} numpy_blas;

static float *allocate(void *context, int64_t count) {
    numpy_blas *blas = context;
    const npy_intp size = count;
    PyEval_RestoreThread(blas->thread);
    blas->memory = PyArray_SimpleNew(1, &size, NPY_FLOAT);
    blas->thread = PyEval_SaveThread();
    return blas->memory ? PyArray_DATA((PyArrayObject *)blas->memory) : NULL;
}

static PyObject *view(const numpy_blas *blas, ho_float_matrices m) {
    const npy_intp dimensions[] = {m.shape[0], m.shape[1], m.shape[2]};
    PyObject *array = PyArray_SimpleNewFromData(3, dimensions, NPY_FLOAT, m.data);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(blas->memory)) < 0) {
        Py_CLEAR(array);
    }
    if (array && m.transposed) {
        Py_SETREF(array, PyArray_SwapAxes((PyArrayObject *)array, 1, 2));
    }
    return array;
}

static bool multiply_floats(void *context, ho_float_matrices a, ho_float_matrices b,
                            ho_float_matrices out) {
    numpy_blas *blas = context;
    PyEval_RestoreThread(blas->thread);
    PyObject *left = view(blas, a), *right = left ? view(blas, b) : NULL;
    PyObject *into = right ? view(blas, out) : NULL;
    PyObject *result =
        into ? PyObject_CallFunctionObjArgs(quiet_matmul, left, right, into, NULL) : NULL;
    const bool done = result != NULL;
    Py_XDECREF(left);
    Py_XDECREF(right);
    Py_XDECREF(into);
    Py_XDECREF(result);
    blas->thread = PyEval_SaveThread();
    return done;
}

/* NumPy may or may not have released the GIL. */
static bool multiply_by_blas(const ho_product *product, ho_product_notes *notes) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    numpy_blas blas = {PyEval_SaveThread(), NULL};
    const bool done =
        ho_product_by_tiles(product, &(ho_blas){allocate, multiply_floats, &blas}, notes);
    PyEval_RestoreThread(blas.thread);
    Py_XDECREF(blas.memory);
    PyGILState_Release(gil);
    return done;
}

static int multiply(const ho_product *product) {
    ho_product_notes notes = 0;
    bool done = true;
    if (ho_product_suits_blas(product)) {
        done = multiply_by_blas(product, &notes);
    } else {
        notes = ho_product_run(product);
    }
    ho_raise_fp_flags(ho_product_flags(product, notes));
    return done ? 0 : -1;
}

/* In each loop, n holds the stack's size and then the core sizes; s holds the three strides along
 * the stack and then each operand's core strides. */

/* (n,k),(k,m)->(n,m) */
static int matmul_loop(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                       const npy_intp *n, const npy_intp *s, NpyAuxData *Py_UNUSED(state)) {
    return multiply(&(ho_product){n[0],
                                  n[1],
                                  n[2],
                                  n[3],
                                  {data[0], s[0], s[3], s[4]},
                                  {data[1], s[1], s[5], s[6]},
                                  {data[2], s[2], s[7], s[8]}});
}

/* (m,n),(n)->(m) */
static int matvec_loop(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                       const npy_intp *n, const npy_intp *s, NpyAuxData *Py_UNUSED(state)) {
    return multiply(&(ho_product){n[0],
                                  n[1],
                                  n[2],
                                  1,
                                  {data[0], s[0], s[3], s[4]},
                                  {data[1], s[1], s[5], 0},
                                  {data[2], s[2], s[6], 0}});
}

/* (n),(n,m)->(m) */
static int vecmat_loop(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                       const npy_intp *n, const npy_intp *s, NpyAuxData *Py_UNUSED(state)) {
    return multiply(&(ho_product){n[0],
                                  1,
                                  n[1],
                                  n[2],
                                  {data[0], s[0], 0, s[3]},
                                  {data[1], s[1], s[4], s[5]},
                                  {data[2], s[2], 0, s[6]}});
}

/* (n),(n)->() */
static int vecdot_loop(PyArrayMethod_Context *Py_UNUSED(context), char *const *data,
                       const npy_intp *n, const npy_intp *s, NpyAuxData *Py_UNUSED(state)) {
    return multiply(&(ho_product){n[0],
                                  1,
                                  n[1],
                                  1,
                                  {data[0], s[0], 0, s[3]},
                                  {data[1], s[1], s[4], 0},
                                  {data[2], s[2], 0, 0}});
}

static PyObject *quiet_ufunc(const char *name) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *errstate = numpy ? PyObject_GetAttrString(numpy, "errstate") : NULL;
    PyObject *settings = errstate ? Py_BuildValue("{ss}", "all", "ignore") : NULL;
    PyObject *decorator = settings ? PyObject_VectorcallDict(errstate, NULL, 0, settings) : NULL;
    PyObject *ufunc = decorator ? ho_numpy_ufunc(name) : NULL;
    PyObject *quiet = ufunc ? PyObject_CallOneArg(decorator, ufunc) : NULL;
    Py_XDECREF(ufunc);
    Py_XDECREF(decorator);
    Py_XDECREF(settings);
    Py_XDECREF(errstate);
    Py_XDECREF(numpy);
    return quiet;
}

int ho_init_matmul(PyObject *Py_UNUSED(module)) {
    static const struct {
        const char *name;
        PyArrayMethod_StridedLoop *loop;
    } products[] = {
        {"matmul", matmul_loop},
        {"matvec", matvec_loop},
        {"vecmat", vecmat_loop},
        {"vecdot", vecdot_loop},
    };
    if (!(quiet_matmul = quiet_ufunc("matmul"))) {
        return -1;
    }
    for (size_t i = 0; i < HO_COUNT_OF(products); i++) {
        PyType_Slot slots[] = {{NPY_METH_strided_loop, products[i].loop}, {0, NULL}};
        PyObject *ufunc = ho_numpy_ufunc(products[i].name);
        const bool failed = !ufunc || ho_add_loop(ufunc, "yy->y", 0, slots) < 0 ||
                            ho_add_promoters(ufunc, "yy->y") < 0;
        Py_XDECREF(ufunc);
        if (failed) {
            return -1;
        }
    }
    return 0;
}
