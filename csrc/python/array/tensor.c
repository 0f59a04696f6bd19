#include "python/array/tensor.h"

#include "python/array/dlpack_import.h"

static PyObject *storage_name, *address_name, *bytes_name, *is_neg_name, *module_name,
    *increment_name;

static bool is_tensor(PyObject *object) {
    for (const PyTypeObject *type = Py_TYPE(object); type; type = type->tp_base) {
        if (!strcmp(type->tp_name, "torch._C.TensorBase")) {
            return true;
        }
    }
    return false;
}

/* For a message, so an attribute that cannot be read is taken to be something else. */
static bool attribute_is(PyObject *tensor, const char *name, const char *text) {
    PyObject *value = PyObject_GetAttrString(tensor, name);
    PyObject *string = value ? PyObject_Str(value) : NULL;
    const bool same = string && PyUnicode_CompareWithASCIIString(string, text) == 0;
    Py_XDECREF(string);
    Py_XDECREF(value);
    PyErr_Clear();
    return same;
}

/* Refuses a tensor that is not plain elements in memory. PyTorch's own error, if one is set, speaks
 * of its internals, so it becomes the cause of one that says what to pass instead. */
static int refuse_kind(ho_operand *operand, PyObject *tensor, bool has_memory) {
    if (PyErr_Occurred() && !ho_is_refusal()) {
        return -1;
    }
    PyObject *cause = ho_take_exception();
    if (attribute_is(tensor, "is_nested", "True")) {
        ho_refuse(operand, PyExc_TypeError,
                  "is a nested tensor; pass its .values(), or each tensor of its .unbind()");
    } else if (attribute_is(tensor, "is_quantized", "True")) {
        ho_refuse(operand, PyExc_TypeError, "is a quantized tensor; pass its .dequantize()");
    } else if (!attribute_is(tensor, "layout", "torch.strided")) {
        ho_refuse(operand, PyExc_TypeError,
                  "is a sparse tensor, or has another layout than torch.strided; pass its "
                  ".to_dense()");
    } else if (has_memory) {
        ho_refuse(operand, PyExc_TypeError, "cannot be shared through DLPack: %S", cause);
    } else {
        ho_refuse(
            operand, PyExc_ValueError,
            "is a %s with no host or CUDA memory of its own; it must be an ordinary tensor, "
            "not a meta, fake, zero or wrapper tensor or one inside torch.func. Of a DTensor, "
            "pass its .to_local()",
            Py_TYPE(tensor)->tp_name);
    }
    ho_set_cause(cause);
    return -1;
}

/* What a method returns, as an integer. It asks nothing once an exception is set. */
static uintptr_t ask(PyObject *object, PyObject *method) {
    PyObject *answer = PyErr_Occurred() ? NULL : PyObject_CallMethodNoArgs(object, method);
    const uintptr_t value = answer ? PyLong_AsSize_t(answer) : 0;
    Py_XDECREF(answer);
    return value == (size_t)-1 ? 0 : value;
}

/* The bytes from the first element to the end of the last, since no stride is negative. */
static int64_t reach_of(const ho_operand *operand) {
    const ho_array *array = &operand->array;
    if (operand->dense_bytes) {
        return operand->dense_bytes;
    }
    int64_t reach = operand->element_bytes;
    for (int d = 0; d < array->ndim; d++) {
        if (array->shape[d] == 0) {
            return 0;
        }
        reach += array->strides[d] * (array->shape[d] - 1);
    }
    return reach;
}

/* Without DLPack's C interface, PyTorch exports no tensor that requires a gradient. */
static int describe(ho_operand *operand, PyObject *tensor, PyObject *storage) {
    int status = ho_borrow_dlpack(operand, tensor, storage);
    if (status == 0) {
        PyObject *detached = PyObject_CallMethod(tensor, "detach", NULL);
        status = detached ? ho_import_dlpack(operand, detached) : -1;
        Py_XDECREF(detached);
    }
    return status;
}

static int read_tensor(ho_operand *operand, PyObject *tensor, PyObject *storage) {
    const uintptr_t start = ask(storage, address_name), bytes = ask(storage, bytes_name);
    if (PyErr_Occurred() || (!start && bytes)) {
        return refuse_kind(operand, tensor, false);
    }
    if (describe(operand, tensor, storage) < 0) {
        /* A ValueError is halfops' own, about the shape, the device or a null pointer. */
        return PyErr_ExceptionMatches(PyExc_ValueError) ? -1 : refuse_kind(operand, tensor, true);
    }
    const uintptr_t first = (uintptr_t)operand->array.data, reach = (uintptr_t)reach_of(operand);
    if (reach && (first < start || first - start + reach > bytes)) {
        return ho_refuse(
            operand, PyExc_ValueError,
            "has elements beyond the %zu bytes of its storage, which was freed or resized; "
            "it must be backed by memory",
            (size_t)bytes);
    }
    return 0;
}

int ho_import_tensor(ho_operand *operand, PyObject *object) {
    if (!is_tensor(object)) {
        return 0;
    }
    operand->tensor = Py_NewRef(object);
    PyObject *storage = PyObject_CallMethodNoArgs(object, storage_name);
    const int status =
        storage ? read_tensor(operand, object, storage) : refuse_kind(operand, object, false);
    Py_XDECREF(storage);
    if (status == 0 && ask(object, is_neg_name)) {
        ho_refuse(operand, PyExc_ValueError,
                  "has a pending negation, which DLPack would drop; pass its .resolve_neg()");
    }
    return PyErr_Occurred() ? -1 : 1;
}

int ho_begin_writes(ho_tensor_writes *writes, const ho_operand *operands, Py_ssize_t count) {
    *writes = (ho_tensor_writes){NULL, NULL};
    for (const ho_operand *operand = operands; operand < operands + count; operand++) {
        if (operand->tensor && operand->written &&
            ((!writes->tensors && !(writes->tensors = PyList_New(0))) ||
             PyList_Append(writes->tensors, operand->tensor) < 0)) {
            Py_XDECREF(writes->tensors);
            return -1;
        }
    }
    if (!writes->tensors) {
        return 0;
    }
    /* The C function behind torch.autograd.graph.increment_version. */
    PyObject *module = PyObject_GetItem(PyImport_GetModuleDict(), module_name);
    writes->increment_version = module ? PyObject_GetAttr(module, increment_name) : NULL;
    Py_XDECREF(module);
    if (!writes->increment_version) {
        Py_DECREF(writes->tensors);
        return -1;
    }
    return 0;
}

int ho_end_writes(ho_tensor_writes *writes, bool happened) {
    if (!writes->tensors) {
        return 0;
    }
    PyObject *result = happened ? PyObject_CallOneArg(writes->increment_version, writes->tensors)
                                : Py_NewRef(Py_None);
    Py_DECREF(writes->increment_version);
    Py_DECREF(writes->tensors);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int ho_init_tensor(PyObject *Py_UNUSED(module)) {
    return (storage_name = PyUnicode_InternFromString("untyped_storage")) &&
                   (address_name = PyUnicode_InternFromString("data_ptr")) &&
                   (bytes_name = PyUnicode_InternFromString("nbytes")) &&
                   (is_neg_name = PyUnicode_InternFromString("is_neg")) &&
                   (module_name = PyUnicode_InternFromString("torch._C")) &&
                   (increment_name = PyUnicode_InternFromString("_increment_version"))
               ? 0
               : -1;
}
