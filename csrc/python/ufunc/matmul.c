/* The bfloat16 loops of matmul, matvec, vecmat and vecdot. Large products are cut into tiles, which
 * are widened and given to NumPy's float32 matmul. */
#include "python/ufunc/ufuncs.h"

#include "cpu/product.h"
#include "python/fp_flags.h"
#include "runtime/platform.h"

/* A tile is at most TILE square. Thin ones are longer and small ones go together, up to about
 * GROUP_ELEMENTS, to repay the call. */
enum { TILE = 2048, GROUP_ELEMENTS = 1 << 16 };

/* np.matmul under np.errstate(all="ignore"). Owned for good. */
static PyObject *quiet_matmul;

/* The float32 memory of one call. As a single block it is reused by malloc from call to call, where
 * several would go back to the system and fault in again. */
typedef struct {
    PyObject *owner;
    float *a, *b, *total, *part;
} workspace;

/* A C-contiguous array in the workspace, or the transpose of one. */
static PyObject *view(const workspace *work, float *values, const int64_t shape[3],
                      bool transposed) {
    const npy_intp dimensions[] = {shape[0], shape[1], shape[2]};
    PyObject *array = PyArray_SimpleNewFromData(3, dimensions, NPY_FLOAT, values);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(work->owner)) < 0) {
        Py_CLEAR(array);
    }
    if (array && transposed) {
        Py_SETREF(array, PyArray_SwapAxes((PyArrayObject *)array, 1, 2));
    }
    return array;
}

/* An array with the values of a tile, laid out in the same order. */
static PyObject *widen(const workspace *work, float *values, ho_matrices tile, int64_t stack,
                       int64_t rows, int64_t columns) {
    const bool transposed = ho_abs(tile.row_stride) < ho_abs(tile.column_stride);
    const int64_t shape[] = {stack, transposed ? columns : rows, transposed ? rows : columns};
    PyThreadState *thread = PyEval_SaveThread();
    ho_widen_matrices(values, transposed ? ho_transposed(tile) : tile, shape);
    PyEval_RestoreThread(thread);
    return view(work, values, shape, transposed);
}

static int multiply_tile(const workspace *work, const ho_product *p, ho_product_notes *notes) {
    const int64_t shape[] = {p->stack, p->rows, p->columns}, size = p->stack * p->rows * p->columns;
    for (int64_t k = 0; k < p->depth; k += TILE) {
        const int64_t depth = ho_min(TILE, p->depth - k);
        PyObject *a =
            widen(work, work->a, ho_matrices_from(p->a, 0, 0, k), p->stack, p->rows, depth);
        PyObject *b = a ? widen(work, work->b, ho_matrices_from(p->b, 0, k, 0),
                                p->b.stack_stride ? p->stack : 1, depth, p->columns)
                        : NULL;
        PyObject *out = b ? view(work, k == 0 ? work->total : work->part, shape, false) : NULL;
        PyObject *result = out ? PyObject_CallFunctionObjArgs(quiet_matmul, a, b, out, NULL) : NULL;
        Py_XDECREF(a);
        Py_XDECREF(b);
        Py_XDECREF(out);
        if (!result) {
            return -1;
        }
        Py_DECREF(result);
        for (int64_t i = 0; k > 0 && i < size; i++) {
            work->total[i] += work->part[i];
        }
    }
    PyThreadState *thread = PyEval_SaveThread();
    *notes |= ho_narrow_matrices(p->out, work->total, shape);
    PyEval_RestoreThread(thread);
    return 0;
}

static int multiply_by_tiles(const ho_product *p, ho_product_notes *notes) {
    const int64_t depth = ho_min(p->depth, TILE);
    const int64_t rows = ho_min(p->rows, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, p->columns)));
    const int64_t columns = ho_min(p->columns, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, rows)));
    const int64_t largest = ho_max(rows * columns, depth * ho_max(rows, columns));
    const int64_t group = ho_min(p->stack, ho_max(1, GROUP_ELEMENTS / largest));

    const npy_intp size =
        group * ((rows + columns) * depth + rows * columns * (p->depth > TILE ? 2 : 1));
    workspace work = {.owner = PyArray_SimpleNew(1, &size, NPY_FLOAT)};
    if (!work.owner) {
        return -1;
    }
    work.a = PyArray_DATA((PyArrayObject *)work.owner);
    work.b = work.a + group * rows * depth;
    work.total = work.b + group * depth * columns;
    work.part = work.total + group * rows * columns;

    int status = 0;
    for (int64_t index = 0; index < p->stack; index += group) {
        for (int64_t row = 0; row < p->rows; row += rows) {
            for (int64_t column = 0; column < p->columns && status == 0; column += columns) {
                const ho_product tile = {ho_min(group, p->stack - index),
                                         ho_min(rows, p->rows - row),
                                         p->depth,
                                         ho_min(columns, p->columns - column),
                                         ho_matrices_from(p->a, index, row, 0),
                                         ho_matrices_from(p->b, index, 0, column),
                                         ho_matrices_from(p->out, index, row, column)};
                status = multiply_tile(&work, &tile, notes);
            }
        }
    }
    Py_DECREF(work.owner);
    return status;
}

static int multiply(const ho_product *product) {
    ho_product_notes notes = 0;
    int status = 0;
    if (ho_product_suits_blas(product)) {
        const PyGILState_STATE gil = PyGILState_Ensure();
        const ho_fp_state saved = ho_fp_enter();
        status = multiply_by_tiles(product, &notes);
        ho_fp_leave(saved);
        PyGILState_Release(gil);
    } else {
        notes = ho_product_run(product);
    }
    ho_raise_fp_flags(ho_product_flags(product, notes));
    return status;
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
