#include "python/array/dlpack_export.h"

#include "python/array/dlpack_capsule.h"

typedef struct {
    union {
        ho_dl_legacy legacy;
        ho_dl_versioned versioned;
    } managed;
    PyObject *owner;
    int64_t dims[];
} exported;

/* A consumer may call this from any thread, and while the interpreter exits. */
static void delete_export(exported *self) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(self->owner);
        PyGILState_Release(state);
    }
    free(self);
}

static void delete_legacy(ho_dl_legacy *managed) { delete_export(managed->manager); }
static void delete_versioned(ho_dl_versioned *managed) { delete_export(managed->manager); }

static PyObject *make_capsule(const ho_operand *operand, bool versioned) {
    const ho_array *array = &operand->array;
    const int size = ho_format_size(array->format);
    exported *self = malloc(sizeof *self + 2 * (size_t)array->ndim * sizeof(int64_t));
    if (!self) {
        return PyErr_NoMemory();
    }
    self->owner = Py_NewRef(operand->owner);
    for (int d = 0; d < array->ndim; d++) {
        self->dims[d] = array->shape[d];
        self->dims[array->ndim + d] = array->strides[d] / size;
    }
    const ho_dl_tensor tensor = {
        .data = array->data,
        .device_type = operand->device == HO_HOST ? HO_DL_CPU : HO_DL_CUDA,
        .device_id = (int32_t)ho_max(operand->device, 0),
        .ndim = array->ndim,
        .code = ho_dlpack_code(array->format),
        .bits = (uint8_t)(8 * size),
        .lanes = 1,
        .shape = self->dims,
        .strides = self->dims + array->ndim,
    };
    if (versioned) {
        self->managed.versioned = (ho_dl_versioned){
            {1, 0}, self, delete_versioned, operand->writable ? 0 : HO_DL_READ_ONLY, tensor};
    } else {
        self->managed.legacy = (ho_dl_legacy){tensor, self, delete_legacy};
    }
    PyObject *capsule = ho_new_capsule(&self->managed, versioned);
    if (!capsule) {
        delete_export(self);
    }
    return capsule;
}

static const char *why_not_exportable(const ho_operand *operand, bool versioned) {
    for (int d = 0; d < operand->array.ndim; d++) {
        if (operand->array.strides[d] % ho_format_size(operand->array.format)) {
            return "its strides are not whole elements";
        }
    }
    if (operand->array.swapped) {
        return "it is byte-swapped";
    }
    return !operand->writable && !versioned ? "it is read-only, which only DLPack 1.0 can say"
                                            : NULL;
}

PyObject *ho_export_dlpack(ho_operand *operand, PyObject *args, PyObject *kwargs,
                           PyObject **stream) {
    static char *keywords[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *version = Py_None, *device = Py_None;
    int copy = 0, major = 0, minor = 0;
    const int own_type = operand->device == HO_HOST ? HO_DL_CPU : HO_DL_CUDA,
              own_id = (int)ho_max(operand->device, 0);
    int type = own_type, id = own_id;
    *stream = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$OOOp:__dlpack__", keywords, stream, &version,
                                     &device, &copy) ||
        (version != Py_None &&
         !PyArg_Parse(version, "(ii);max_version must be None or two ints", &major, &minor)) ||
        (device != Py_None &&
         !PyArg_Parse(device, "(ii);dl_device must be None or two ints", &type, &id))) {
        return NULL;
    }
    const char *reason = copy || type != own_type || id != own_id
                             ? "halfops shares memory where it is, and makes no copy"
                             : why_not_exportable(operand, major >= 1);
    return reason ? PyErr_Format(PyExc_BufferError, "cannot export the array: %s", reason)
                  : make_capsule(operand, major >= 1);
}
