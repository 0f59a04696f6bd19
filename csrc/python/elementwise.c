/* The elementwise functions, for halfops/_elementwise.py. */
#include "python/call.h"

#include "ops/map.h"
#include "ops/weighted_sum.h"

typedef struct {
    ho_map map;
    ho_array arrays[HO_MAP_OPERANDS];
} map_task;

static ho_outcome map_on_cpu(const ho_call *call, void *context) {
    const map_task *task = context;
    return ho_cpu_map(&task->map, task->arrays, call->interrupted) ? HO_DONE : HO_STOPPED;
}

static void map_on_gpu(ho_gpu_call *gpu, bool staged, void *context) {
    const map_task *task = context;
    (staged ? ho_staged_map : ho_gpu_map)(gpu, &task->map, task->arrays);
}

/* Adds the output to a call whose operands are the inputs, and runs the task. Returns the result.
 */
static PyObject *run_map(ho_call *call, map_task *task, ho_format format, PyObject *out,
                         PyObject *device) {
    const Py_ssize_t inputs = call->count;
    ho_operand *first = &call->operands[0], *last = &call->operands[inputs - 1];
    const ho_array *largest = last->array.ndim > first->array.ndim ? &last->array : &first->array;
    int64_t shape[HO_MAX_DIMS];
    const int ndim = largest->ndim;
    int status = ho_broadcast_shape(first, last, shape);

    ho_operand *output = NULL;
    if (status == 0 && out != Py_None) {
        status = (output = ho_call_add_output(call, out, 1u << format, ndim, shape)) ? 0 : -1;
        for (Py_ssize_t i = 0; i < inputs && status == 0; i++) {
            status = ho_require_separate(output, &call->operands[i], true);
        }
    }
    if (status < 0 || ho_call_place(call, device) < 0 ||
        (!output && !(output = ho_call_allocate(call, format, ndim, shape, largest)))) {
        return ho_call_finish(call, -1, NULL, NULL);
    }
    task->arrays[0] = output->array;
    for (int k = 0; k < HO_MAP_OPERANDS; k++) {
        task->map.formats[k] = task->arrays[k].format;
    }
    status = ho_call_run(call, (ho_runner){map_on_cpu, map_on_gpu}, task, ho_count(ndim, shape));
    return ho_call_finish(call, status, output, out);
}

static bool is_python_number(PyObject *object) {
    return PyFloat_CheckExact(object) || PyLong_Check(object);
}

/* A Python number takes the dtype of the array beside it, by that dtype's own conversion. */
static int set_constant(map_task *task, int input, PyObject *number) {
    const ho_format format = task->arrays[HO_MAP_OPERANDS - input].format;
    task->map.constant_input = input;
    task->arrays[input] = (ho_array){.data = (char *)&task->map.constant, .format = format};
    PyArray_Descr *descr = ho_format_descr(format);
    const int status = PyArray_Pack(descr, &task->map.constant, number);
    Py_DECREF(descr);
    return status;
}

static PyObject *logaddexp(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *inputs[HO_MAP_OPERANDS], *out, *device;
    int base2;
    if (!PyArg_ParseTuple(args, "OOpOO", &inputs[1], &inputs[2], &base2, &out, &device)) {
        return NULL;
    }
    map_task task = {.map.kind = base2 ? HO_LOGADDEXP2 : HO_LOGADDEXP};
    const int number = is_python_number(inputs[2]) ? 2 : is_python_number(inputs[1]) ? 1 : 0;
    ho_call call;
    ho_call_init(&call, HO_MAP_OPERANDS);
    for (int k = 1; k <= 2; k++) {
        if (k != number) {
            const ho_operand *operand =
                ho_call_add(&call, inputs[k], k == 1 ? "a" : "b", -1, HO_INPUTS);
            if (!operand) {
                return ho_call_finish(&call, -1, NULL, NULL);
            }
            task.arrays[k] = operand->array;
        }
    }
    if (number && set_constant(&task, number, inputs[number]) < 0) {
        return ho_call_finish(&call, -1, NULL, NULL);
    }
    const ho_format format =
        task.arrays[1].format == task.arrays[2].format ? task.arrays[1].format : HO_F32;
    return run_map(&call, &task, format, out, device);
}

static PyObject *run_unary(ho_map map, PyObject *x, unsigned formats, ho_format format,
                           PyObject *out, PyObject *device) {
    ho_call call;
    ho_call_init(&call, 2);
    const ho_operand *input = ho_call_add(&call, x, "x", -1, formats);
    if (!input) {
        return ho_call_finish(&call, -1, NULL, NULL);
    }
    map_task task = {map, {[1] = input->array, [2].format = HO_ABSENT}};
    task.map.cast.from = input->array.format;
    return run_map(&call, &task, format, out, device);
}

static PyObject *classify(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *out, *device;
    int which;
    if (!PyArg_ParseTuple(args, "iOOO", &which, &x, &out, &device)) {
        return NULL;
    }
    return run_unary((ho_map){.kind = HO_CLASSIFY, .which = (ho_class)which}, x, HO_INPUTS, HO_BOOL,
                     out, device);
}

static PyObject *cast(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *dtype, *out, *device;
    int rounding, flush;
    unsigned long long seed;
    ho_format format;
    if (!PyArg_ParseTuple(args, "OOipKOO", &x, &dtype, &rounding, &flush, &seed, &out, &device) ||
        ho_parse_dtype(dtype, &format) < 0) {
        return NULL;
    }
    /* Steps count from 1, so no optimizer shares these bits. */
    const ho_cast how = {.to = format,
                         .rounding = (ho_rounding)rounding,
                         .flush = flush,
                         .key = ho_make_random_key(seed, 0)};
    return run_unary((ho_map){.kind = HO_CAST, .cast = how}, x, HO_FLOATS, format, out, device);
}

typedef struct {
    const ho_array *out;
    ho_term *terms;
    Py_ssize_t count;
} sum_task;

static ho_outcome sum_on_cpu(const ho_call *Py_UNUSED(call), void *context) {
    const sum_task *task = context;
    ho_weighted_sum(task->out, task->terms, task->count);
    return HO_DONE;
}

static int run_weighted_sum(ho_call *call, sum_task *task, PyObject *arrays, PyObject *weights,
                            PyObject *out, ho_operand **output) {
    const ho_array *first = &call->operands[0].array;
    ho_format format = HO_F32;
    for (Py_ssize_t i = 0; i < task->count; i++) {
        ho_operand *term = ho_call_add(call, PyTuple_GET_ITEM(arrays, i), "arrays", i, HO_INPUTS);
        if (!term || ho_require_shape(term, first->ndim, first->shape, "arrays[0]") < 0) {
            return -1;
        }
        if (term->device != HO_HOST) {
            return ho_refuse(term, PyExc_ValueError, "is on a GPU; weighted_sum takes host arrays");
        }
        format = i == 0 || term->array.format == format ? term->array.format : HO_F32;
        task->terms[i] = (ho_term){term->array, PyFloat_AsDouble(PyTuple_GET_ITEM(weights, i))};
        if (PyErr_Occurred()) {
            return -1;
        }
    }
    *output = out == Py_None ? ho_call_allocate(call, format, first->ndim, first->shape, NULL)
                             : ho_call_add_output(call, out, HO_FLOATS, first->ndim, first->shape);
    int status = *output ? ho_call_place(call, Py_None) : -1;
    for (Py_ssize_t i = 0; i < task->count && status == 0; i++) {
        status = ho_require_separate(*output, &call->operands[i], true);
    }
    if (status < 0) {
        return -1;
    }
    task->out = &(*output)->array;
    return ho_call_run(call, (ho_runner){sum_on_cpu, NULL}, task,
                       ho_count(first->ndim, first->shape));
}

static PyObject *weighted_sum(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays, *weights, *out;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &arrays, &PyTuple_Type, &weights, &out)) {
        return NULL;
    }
    const Py_ssize_t count = PyTuple_GET_SIZE(arrays);
    if (count == 0 || PyTuple_GET_SIZE(weights) != count) {
        return PyErr_Format(
            PyExc_ValueError,
            "arrays has length %zd and weights %zd; they must have the same length, at least 1",
            count, PyTuple_GET_SIZE(weights));
    }
    ho_call call;
    if (ho_call_init(&call, count + 1) < 0) {
        return NULL;
    }
    sum_task task = {.terms = PyMem_New(ho_term, count), .count = count};
    ho_operand *output = NULL;
    const int status = task.terms ? run_weighted_sum(&call, &task, arrays, weights, out, &output)
                                  : (PyErr_NoMemory(), -1);
    PyMem_Free(task.terms);
    return ho_call_finish(&call, status, output, out);
}

static PyMethodDef methods[] = {
    {"logaddexp", logaddexp, METH_VARARGS, NULL},
    {"classify", classify, METH_VARARGS, NULL},
    {"cast", cast, METH_VARARGS, NULL},
    {"weighted_sum", weighted_sum, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_elementwise(PyObject *module) {
    if (PyModule_AddIntConstant(module, "IS_NAN", HO_IS_NAN) < 0 ||
        PyModule_AddIntConstant(module, "IS_INF", HO_IS_INF) < 0 ||
        PyModule_AddIntConstant(module, "IS_FINITE", HO_IS_FINITE) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, methods);
}
