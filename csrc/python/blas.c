#include "python/blas.h"

/* np.matmul under np.errstate(all="ignore"). Owned for good. */
static PyObject *quiet_matmul;

static float *allocate(int64_t count, void **owner) {
    const npy_intp size = count;
    const PyGILState_STATE gil = PyGILState_Ensure();
    *owner = PyArray_SimpleNew(1, &size, NPY_FLOAT);
    PyGILState_Release(gil);
    return *owner ? PyArray_DATA(*owner) : NULL;
}

static void release(void *owner) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF((PyObject *)owner);
    PyGILState_Release(gil);
}

static PyObject *view(PyObject *owner, ho_float_matrices m) {
    const npy_intp dimensions[] = {m.shape[0], m.shape[1], m.shape[2]};
    PyObject *array = PyArray_SimpleNewFromData(3, dimensions, NPY_FLOAT, m.data);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner)) < 0) {
        Py_CLEAR(array);
    }
    if (array && m.transposed) {
        Py_SETREF(array, PyArray_SwapAxes((PyArrayObject *)array, 1, 2));
    }
    return array;
}

static bool multiply(void *owner, ho_float_matrices a, ho_float_matrices b, ho_float_matrices out) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *left = view(owner, a), *right = left ? view(owner, b) : NULL;
    PyObject *into = right ? view(owner, out) : NULL;
    PyObject *result =
        into ? PyObject_CallFunctionObjArgs(quiet_matmul, left, right, into, NULL) : NULL;
    const bool done = result != NULL;
    Py_XDECREF(left);
    Py_XDECREF(right);
    Py_XDECREF(into);
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return done;
}

const ho_blas ho_numpy_blas = {allocate, release, multiply};

int ho_init_blas(PyObject *Py_UNUSED(module)) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *errstate = numpy ? PyObject_GetAttrString(numpy, "errstate") : NULL;
    PyObject *settings = errstate ? Py_BuildValue("{ss}", "all", "ignore") : NULL;
    PyObject *decorator = settings ? PyObject_VectorcallDict(errstate, NULL, 0, settings) : NULL;
    PyObject *ufunc = decorator ? PyObject_GetAttrString(numpy, "matmul") : NULL;
    quiet_matmul = ufunc ? PyObject_CallOneArg(decorator, ufunc) : NULL;
    Py_XDECREF(ufunc);
    Py_XDECREF(decorator);
    Py_XDECREF(settings);
    Py_XDECREF(errstate);
    Py_XDECREF(numpy);
    return quiet_matmul ? 0 : -1;
}
