/* Questions about a whole list of arrays, for halfops/optim and halfops/torch. */
#include "python/call/action.h"
#include "python/call/call.h"

#include "cpu/reduce.h"

/* Adds the tuple's arrays, which must all be in one place. */
static int add_all(ho_call *call, PyObject *arrays, const char *name) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        if (!ho_call_add(call, PyTuple_GET_ITEM(arrays, i), name, i, HO_INPUTS)) {
            return -1;
        }
    }
    return ho_call_place(call, Py_None);
}

static PyObject *list_shapes_and_formats(const ho_call *call) {
    PyObject *list = PyList_New(call->count);
    for (Py_ssize_t i = 0; list && i < call->count; i++) {
        const ho_array *array = &call->operands[i].array;
        PyObject *item = Py_BuildValue("Ns", ho_shape_tuple(array->ndim, array->shape),
                                       ho_format_name(array->format));
        if (item) {
            PyList_SET_ITEM(list, i, item);
        } else {
            Py_CLEAR(list);
        }
    }
    return list;
}

/* Refuses parameters that a step could not update. Returns their GPU's ordinal, or -1 for the host,
 * and the shape and the dtype's name of each. */
static PyObject *describe_parameters(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *params, *result = NULL;
    ho_call call;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &params) ||
        ho_call_init(&call, PyTuple_GET_SIZE(params)) < 0) {
        return NULL;
    }
    if (add_all(&call, params, "param") == 0 && ho_require_all_separate(&call, NULL) == 0) {
        result = Py_BuildValue("iN", call.device, list_shapes_and_formats(&call));
    }
    ho_call_finish(&call, -1, NULL, NULL);
    return result;
}

/* The call's last operand has an element for the norm of each of the others. */
static void plan_norm(ho_reduce_plan *plan, const ho_call *call, Py_ssize_t i) {
    const ho_array *in = &call->operands[i].array;
    ho_array out = call->operands[call->count - 1].array;
    out.data += i * (Py_ssize_t)sizeof(double);
    out.ndim = 0;
    const ho_reduction how = {HO_SQUARE_SUM, HO_PLAIN, in->format, HO_F64, true, 1};
    ho_plan_reduction(plan, how, in, UINT64_MAX, &out);
}

static ho_outcome on_cpu(const ho_call *call, void *Py_UNUSED(task)) {
    ho_outcome outcome = HO_DONE;
    for (Py_ssize_t i = 0; outcome == HO_DONE && i < call->count - 1; i++) {
        ho_reduce_plan plan;
        plan_norm(&plan, call, i);
        outcome = ho_cpu_reduce(&plan, call->interrupted);
    }
    return outcome;
}

static void on_gpu(ho_gpu_call *gpu, bool Py_UNUSED(staged), void *task) {
    const ho_call *call = task;
    for (Py_ssize_t i = 0; i < call->count - 1; i++) {
        ho_reduce_plan plan;
        plan_norm(&plan, call, i);
        ho_gpu_reduce(gpu, &plan);
    }
}

/* The 2-norm of each gradient, in one float64 array where they are: a GPU is waited for once. */
static PyObject *gradient_norms(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *grads;
    ho_call call;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &grads) ||
        ho_call_init(&call, PyTuple_GET_SIZE(grads) + 1) < 0) {
        return NULL;
    }
    const int64_t count = PyTuple_GET_SIZE(grads);
    const ho_operand *norms =
        add_all(&call, grads, "grad") < 0 ? NULL : ho_call_allocate(&call, HO_F64, 1, &count, NULL);
    int64_t elements = 0;
    for (Py_ssize_t i = 0; norms && i < call.count; i++) {
        elements += ho_count(call.operands[i].array.ndim, call.operands[i].array.shape);
    }
    const int status =
        norms ? ho_call_run(&call, (ho_runner){on_cpu, on_gpu}, &call, elements) : -1;
    return ho_call_finish(&call, status, norms, Py_None);
}

/* Adds a count of steps, and returns the number of the next step. NULL if it cannot be raised. */
static PyObject *add_count(ho_call *call, PyObject *object) {
    ho_operand *count = ho_call_add(call, object, "step", -1, 1 << HO_F32 | 1 << HO_F64);
    if (!count || ho_require_writable(count) < 0) {
        return NULL;
    }
    const ho_array *array = &count->array;
    const bool single = array->format == HO_F32;
    double taken = -1;
    if (count->device == HO_HOST && array->ndim == 0 && !array->swapped &&
        (uintptr_t)array->data % (uintptr_t)ho_format_size(array->format) == 0) {
        taken = single ? *(const float *)array->data : *(const double *)array->data;
    }
    if (!(taken >= 0 && taken < (single ? 0x1p24 : 0x1p53) && taken == floor(taken))) {
        ho_refuse(count, PyExc_ValueError,
                  "cannot be raised by 1; it must be one whole number, on the host");
        return NULL;
    }
    return PyLong_FromLongLong((long long)taken + 1);
}

static int raise_counts(void *context) {
    const ho_call *call = context;
    for (Py_ssize_t i = 0; i < call->count; i++) {
        const ho_array *array = &call->operands[i].array;
        if (array->format == HO_F32) {
            *(float *)array->data += 1;
        } else {
            *(double *)array->data += 1;
        }
    }
    return 0;
}

static void discard_counts(void *context) {
    ho_call_finish(context, -1, NULL, NULL);
    PyMem_Free(context);
}

/* For step counts that are tensors: each plus 1, as an int, and the action that stores that. */
static PyObject *prepare_counts(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *counts;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &counts)) {
        return NULL;
    }
    ho_call *call = PyMem_New(ho_call, 1);
    if (!call) {
        return PyErr_NoMemory();
    }
    const Py_ssize_t length = PyTuple_GET_SIZE(counts);
    PyObject *steps = ho_call_init(call, length) < 0 ? NULL : PyList_New(length);
    for (Py_ssize_t i = 0; steps && i < length; i++) {
        PyObject *step = add_count(call, PyTuple_GET_ITEM(counts, i));
        if (step) {
            PyList_SET_ITEM(steps, i, step);
        } else {
            Py_CLEAR(steps);
        }
    }
    if (!steps) {
        discard_counts(call);
        return NULL;
    }
    return Py_BuildValue("NN", steps,
                         ho_new_action((ho_action){call, raise_counts, discard_counts}));
}

static PyMethodDef methods[] = {
    {"describe_parameters", describe_parameters, METH_VARARGS, NULL},
    {"gradient_norms", gradient_norms, METH_VARARGS, NULL},
    {"prepare_counts", prepare_counts, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_optimizers(PyObject *module) { return PyModule_AddFunctions(module, methods); }
