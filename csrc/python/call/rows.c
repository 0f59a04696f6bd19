/* The row functions, for halfops/_rows.py. */
#include "python/call/call.h"

#include "cpu/rows.h"

static ho_outcome on_cpu(const ho_call *call, void *plan) {
    return ho_cpu_rows(plan, call->interrupted);
}

static void on_gpu(ho_gpu_call *gpu, bool staged, void *plan) {
    (staged ? ho_staged_rows : ho_gpu_rows)(gpu, plan);
}

typedef struct {
    PyObject *x, *axis, *where, *out, *device;
    ho_row_rule rule;
} arguments;

static int run(ho_call *call, const arguments *args, ho_operand **output) {
    ho_operand *x = ho_call_add(call, args->x, "x", -1, HO_WIDE_SET), *mask = NULL, *out = NULL;
    int axis;
    if (!x || ho_parse_axis(args->axis, x->array.ndim, "an int", &axis) < 0) {
        return -1;
    }
    const ho_array *in = &x->array;
    if (args->where != Py_None &&
        (!(mask = ho_call_add(call, args->where, "where", -1, 1 << HO_BOOL)) ||
         ho_require_broadcast(mask, x) < 0)) {
        return -1;
    }
    if (args->out != Py_None &&
        (!(out = ho_call_add_output(call, args->out, 1u << in->format, in->ndim, in->shape)) ||
         ho_require_separate(out, x, true) < 0 ||
         (mask && ho_require_separate(out, mask, false) < 0))) {
        return -1;
    }
    if (ho_call_place(call, args->device) < 0 ||
        (!out && !(out = ho_call_allocate(call, in->format, in->ndim, in->shape, in)))) {
        return -1;
    }
    *output = out;
    ho_row_plan plan;
    const int64_t elements = ho_count(in->ndim, in->shape);
    if (elements > 0) {
        ho_plan_rows(
            &plan, args->rule,
            (ho_array[]){*in, out->array, mask ? mask->array : (ho_array){.format = HO_ABSENT}},
            axis);
    }
    return ho_call_run(call, (ho_runner){on_cpu, on_gpu}, &plan, elements);
}

static PyObject *rows(PyObject *Py_UNUSED(module), PyObject *tuple) {
    arguments args;
    const char *name;
    if (!PyArg_ParseTuple(tuple, "sOOOOO", &name, &args.x, &args.axis, &args.where, &args.out,
                          &args.device)) {
        return NULL;
    }
    for (args.rule = 0;
         args.rule < HO_ROW_RULE_COUNT && strcmp(ho_row(args.rule).name, name) != 0;) {
        args.rule++;
    }
    if (args.rule == HO_ROW_RULE_COUNT) {
        return PyErr_Format(PyExc_ValueError, "there is no row function %s", name);
    }
    ho_call call;
    ho_operand *output = NULL;
    ho_call_init(&call, HO_ROW_OPERANDS);
    const int status = run(&call, &args, &output);
    return ho_call_finish(&call, status, output, args.out);
}

static PyMethodDef methods[] = {
    {"rows", rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int ho_init_rows(PyObject *module) { return PyModule_AddFunctions(module, methods); }
