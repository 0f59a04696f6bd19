/* Questions about the CUDA back end, for halfops/cuda.py and the tests. */
#include "python/module.h"

#include "gpu/gpu.h"

/* The number of devices, and why there is none. */
static PyObject *cuda_devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    ho_gpu_call call;
    int count;
    Py_BEGIN_ALLOW_THREADS count = ho_gpu_count(&call);
    Py_END_ALLOW_THREADS return Py_BuildValue("is", count, call.failed ? call.message : "");
}

static PyObject *cuda_launches(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromLongLong(ho_gpu_launches());
}

static PyObject *cuda_set_staging_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int bytes;
    if (!PyArg_ParseTuple(args, "i", &bytes)) {
        return NULL;
    }
    if (bytes < HO_MIN_STAGING_BYTES) {
        return PyErr_Format(PyExc_ValueError, "a chunk must have at least %d bytes",
                            HO_MIN_STAGING_BYTES);
    }
    return PyLong_FromLongLong(ho_set_staging_bytes(bytes));
}

static PyMethodDef methods[] = {
    {"cuda_devices", cuda_devices, METH_NOARGS, NULL},
    {"cuda_launches", cuda_launches, METH_NOARGS, NULL},
    {"cuda_set_staging_bytes", cuda_set_staging_bytes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_cuda(PyObject *module) {
    ho_gpu_init();
    if (PyModule_AddStringConstant(module, "CUDA_ARCHITECTURES", ho_gpu_architectures()) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, methods);
}
