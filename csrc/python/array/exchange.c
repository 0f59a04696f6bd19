/* Host arrays to and from other libraries, for halfops/_exchange.py. */
#include "python/array/dlpack_export.h"
#include "python/array/import.h"

/* A NumPy view, or None if halfops has no format for the dtype. */
static PyObject *host_view(PyObject *Py_UNUSED(module), PyObject *x) {
    ho_operand operand;
    PyObject *view = NULL;
    ho_operand_init(&operand, "x", -1);
    if (ho_operand_import(&operand, x) == 0) {
        if (operand.device != HO_HOST) {
            ho_refuse(
                &operand, PyExc_ValueError,
                "is on a GPU; a NumPy view needs a host array, such as its .to_numpy() or .cpu()");
        } else if (operand.array.format == HO_ABSENT) {
            view = Py_NewRef(PyArray_Check(operand.owner) ? operand.owner : Py_None);
        } else if ((view = ho_numpy_view(&operand.array, operand.writable)) &&
                   PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(operand.owner)) < 0) {
            Py_CLEAR(view);
        }
    }
    ho_operand_release(&operand);
    return view;
}

/* host_dlpack(array, **options) is array.__dlpack__(**options) for any format of halfops. */
static PyObject *host_dlpack(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *array, *capsule = NULL, *no_args = PyTuple_New(0);
    ho_dlpack_request request;
    const bool parsed = no_args && PyArg_ParseTuple(args, "O!", &PyArray_Type, &array) &&
                        ho_parse_dlpack_request(no_args, kwargs, HO_HOST, &request) == 0;
    Py_XDECREF(no_args);
    if (!parsed) {
        return NULL;
    }
    if (request.stream != Py_None) {
        return PyErr_Format(PyExc_ValueError, "stream is %R; it must be None for a host array",
                            request.stream);
    }
    array = request.copy ? PyArray_NewCopy((PyArrayObject *)array, NPY_CORDER) : Py_NewRef(array);
    ho_operand operand;
    ho_operand_init(&operand, "x", -1);
    if (array && ho_operand_import(&operand, array) == 0 &&
        ho_operand_require(&operand, HO_ANY_FORMAT) == 0) {
        capsule = ho_export_dlpack(&operand, &request);
    }
    ho_operand_release(&operand);
    Py_XDECREF(array);
    return capsule;
}

static PyMethodDef methods[] = {
    {"host_view", host_view, METH_O, NULL},
    {"host_dlpack", (PyCFunction)(void (*)(void))host_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_exchange(PyObject *module) { return PyModule_AddFunctions(module, methods); }
