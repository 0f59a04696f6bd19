#include "python/array/dlpack_export.h"

#include "gpu/gpu.h"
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

int ho_dlpack_device_type(int device) {
    return device == HO_HOST ? HO_DL_CPU : ho_vendor->id == HO_AMD ? HO_DL_ROCM : HO_DL_CUDA;
}

static PyObject *make_capsule(const ho_operand *operand, bool versioned, bool copied) {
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
        .device_type = ho_dlpack_device_type(operand->device),
        .device_id = (int32_t)ho_max(operand->device, 0),
        .ndim = array->ndim,
        .code = (uint8_t)ho_info(array->format).dlpack_code,
        .bits = (uint8_t)ho_info(array->format).bits,
        .lanes = 1,
        .shape = self->dims,
        .strides = self->dims + array->ndim,
    };
    if (versioned) {
        const uint64_t flags = (operand->writable ? 0 : HO_DL_READ_ONLY) |
                               (copied ? HO_DL_COPIED : 0) | (tensor.bits < 8 ? HO_DL_PADDED : 0);
        /* The narrow formats' codes came with 1.1. */
        const ho_dl_version version = {1, ho_is_narrow(array->format)};
        self->managed.versioned = (ho_dl_versioned){version, self, delete_versioned, flags, tensor};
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
    const int size = ho_format_size(operand->array.format);
    if (size == 0) {
        return "halfops has no format for its dtype";
    }
    for (int d = 0; d < operand->array.ndim; d++) {
        if (operand->array.strides[d] % size) {
            return "its strides are not whole elements";
        }
    }
    if (operand->array.swapped) {
        return "it is byte-swapped";
    }
    if (ho_info(operand->array.format).bits < 8 && !versioned) {
        return "each element has a byte to itself, which only DLPack 1.1 can say";
    }
    return !operand->writable && !versioned ? "it is read-only, which only DLPack 1.0 can say"
                                            : NULL;
}

int ho_parse_dlpack_request(PyObject *args, PyObject *kwargs, int device,
                            ho_dlpack_request *request) {
    static char *keywords[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *version = Py_None, *wanted = Py_None, *copy = Py_None;
    const int own_type = ho_dlpack_device_type(device), own_id = (int)ho_max(device, 0);
    int major = 0, minor = 0, type = own_type, id = own_id, must_copy = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$OOOO:__dlpack__", keywords, &stream, &version,
                                     &wanted, &copy) ||
        (version != Py_None &&
         !PyArg_Parse(version, "(ii);max_version must be None or two ints", &major, &minor)) ||
        (wanted != Py_None &&
         !PyArg_Parse(wanted, "(ii);dl_device must be None or two ints", &type, &id)) ||
        !PyArg_Parse(copy, "p", &must_copy)) {
        return -1;
    }
    const bool moves = type != own_type || id != own_id;
    if (moves && (type != HO_DL_CPU || id != 0 || !(must_copy || copy == Py_None))) {
        PyErr_Format(PyExc_BufferError,
                     "dl_device is %R; it must be the array's own, (%d, %d), or the host if a copy "
                     "is allowed",
                     wanted, own_type, own_id);
        return -1;
    }
    *request = (ho_dlpack_request){stream, major >= 1, must_copy || moves, moves};
    return 0;
}

PyObject *ho_export_dlpack(const ho_operand *operand, const ho_dlpack_request *request) {
    const char *reason = why_not_exportable(operand, request->versioned);
    return reason ? PyErr_Format(PyExc_BufferError, "cannot export the array: %s", reason)
                  : make_capsule(operand, request->versioned, request->copy);
}
