#include "python/array/dlpack_import.h"

#include "gpu/gpu.h"
#include "python/array/cuda_interface.h"
#include "python/array/dlpack_capsule.h"

static PyObject *exchange_name, *dlpack_name, *device_name;

static void describe_dtype(ho_operand *operand, const ho_dl_tensor *tensor, bool padded) {
    for (int format = 0; format < HO_ABSENT; format++) {
        if (tensor->lanes == 1 && tensor->code == ho_info((ho_format)format).dlpack_code &&
            tensor->bits == ho_info((ho_format)format).bits) {
            if (tensor->bits >= 8 || padded) {
                operand->array.format = (ho_format)format;
            } else {
                PyOS_snprintf(operand->dtype, sizeof operand->dtype, "packed %s",
                              ho_format_name((ho_format)format));
            }
            return;
        }
    }
    static const char *const kinds[] = {"int",    "uint",    "float", "handle",
                                        "bfloat", "complex", "bool"};
    if (tensor->code < HO_COUNT_OF(kinds) && tensor->lanes == 1) {
        PyOS_snprintf(operand->dtype, sizeof operand->dtype, "%s%d", kinds[tensor->code],
                      tensor->bits);
    } else {
        PyOS_snprintf(operand->dtype, sizeof operand->dtype, "code %d, %dx%d bits", tensor->code,
                      tensor->lanes, tensor->bits);
    }
}

/* HO_VENDORS for memory that is no GPU's. */
static ho_vendor_id vendor_of(long device_type) {
    return device_type == HO_DL_CUDA || device_type == HO_DL_CUDA_MANAGED ? HO_NVIDIA
           : device_type == HO_DL_ROCM                                    ? HO_AMD
                                                                          : HO_VENDORS;
}

/* If no GPU is usable, the call says why when it needs one. */
static int check_vendor(ho_operand *operand, ho_vendor_id vendor) {
    ho_gpu_call call;
    if (ho_gpu_count(&call) == 0 || vendor == ho_vendor->id) {
        return 0;
    }
    return ho_refuse(operand, PyExc_ValueError,
                     "is on an %s GPU, but halfops is using %s's; build it with HALFOPS_CUDA_ARCHS "
                     "set to that GPU's architecture alone",
                     ho_vendors[vendor].maker, ho_vendor->maker);
}

static int read_tensor(ho_operand *operand, const ho_dl_tensor *tensor, uint64_t flags) {
    const int type = tensor->device_type;
    if (vendor_of(type) != HO_VENDORS && tensor->device_id >= 0) {
        if (check_vendor(operand, vendor_of(type)) < 0) {
            return -1;
        }
        operand->device = tensor->device_id;
    } else if (type != HO_DL_CPU && type != HO_DL_CUDA_HOST && type != HO_DL_ROCM_HOST) {
        return ho_refuse(operand, PyExc_ValueError,
                         "is on DLPack device (%d, %d); it must be in host, CUDA or ROCm memory",
                         tensor->device_type, tensor->device_id);
    }
    describe_dtype(operand, tensor, flags & HO_DL_PADDED);
    if (tensor->byte_offset >> 60) {
        return ho_refuse(operand, PyExc_ValueError, "has a byte offset that overflows");
    }
    operand->array.data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    operand->element_bytes = (tensor->bits * tensor->lanes + 7) / 8;
    return ho_operand_set_dims(operand, tensor->ndim, tensor->shape, tensor->strides,
                               operand->element_bytes);
}

static int read_versioned(ho_operand *operand, const ho_dl_versioned *managed) {
    if (managed->version.major != 1) {
        return ho_refuse(operand, PyExc_BufferError,
                         "uses DLPack version %u; halfops reads version 1", managed->version.major);
    }
    operand->writable = !(managed->flags & (HO_DL_READ_ONLY | HO_DL_COPIED));
    return read_tensor(operand, &managed->tensor, managed->flags);
}

/* Takes over the capsule's tensor. A legacy one cannot say whether it may be written, so, as in
 * NumPy, it may not. */
static int consume(ho_operand *operand, PyObject *capsule) {
    const bool versioned = PyCapsule_IsValid(capsule, HO_DL_VERSIONED);
    if (!versioned && !PyCapsule_IsValid(capsule, HO_DL_LEGACY)) {
        return ho_refuse(
            operand, PyExc_TypeError,
            "has a __dlpack__ that returned %R; it must return an unused DLPack capsule", capsule);
    }
    void *managed = PyCapsule_GetPointer(capsule, versioned ? HO_DL_VERSIONED : HO_DL_LEGACY);
    if (!(operand->owner = ho_new_capsule(managed, versioned))) {
        return -1;
    }
    PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");
    return versioned ? read_versioned(operand, managed)
                     : read_tensor(operand, &((ho_dl_legacy *)managed)->tensor, 0);
}

/* Threads that are handed one capsule must not both find it unused. */
static int consume_alone(ho_operand *operand, PyObject *capsule) {
#if defined(Py_GIL_DISABLED)
    int status;
    Py_BEGIN_CRITICAL_SECTION(capsule);
    status = consume(operand, capsule);
    Py_END_CRITICAL_SECTION();
    return status;
#else
    return consume(operand, capsule);
#endif
}

const ho_dl_exchange *ho_find_exchange(PyObject *type) {
    PyObject *capsule = ho_optional_attribute(type, exchange_name);
    const ho_dl_exchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (capsule && !exchange) {
        PyErr_Clear();
    }
    Py_XDECREF(capsule);
    return exchange && exchange->version.major == 1 ? exchange : NULL;
}

static int ask_for_stream(ho_operand *operand, const ho_dl_exchange *exchange, int device_type) {
    if (operand->device != HO_HOST) {
        void *stream;
        device_type = device_type == HO_DL_CUDA_MANAGED ? HO_DL_CUDA : device_type;
        if (exchange->current_stream(device_type, operand->device, &stream) < 0) {
            return -1;
        }
        ho_operand_set_stream(operand, stream);
    }
    return 1;
}

int ho_borrow_dlpack(ho_operand *operand, const ho_dl_exchange *exchange, PyObject *object,
                     PyObject *owner) {
    ho_dl_tensor tensor;
    if (exchange->borrow_from_object(object, &tensor) < 0 || read_tensor(operand, &tensor, 0) < 0) {
        return -1;
    }
    operand->owner = Py_NewRef(owner);
    operand->writable = true;
    return ask_for_stream(operand, exchange, tensor.device_type);
}

static int import_by_exchange(ho_operand *operand, PyObject *object) {
    const ho_dl_exchange *exchange = ho_find_exchange((PyObject *)Py_TYPE(object));
    if (!exchange) {
        return PyErr_Occurred() ? -1 : 0;
    }
    ho_dl_versioned *managed;
    if (exchange->from_object(object, &managed) < 0) {
        /* __dlpack__ will fail too, with a better message. */
        PyErr_Clear();
        return 0;
    }
    if (!(operand->owner = ho_new_capsule(managed, true))) {
        managed->deleter(managed);
        return -1;
    }
    return read_versioned(operand, managed) < 0
               ? -1
               : ask_for_stream(operand, exchange, managed->tensor.device_type);
}

/* The type of device that the producer says it is on, or -1. */
static long claimed_type(ho_operand *operand, PyObject *object) {
    PyObject *device = PyObject_CallMethodNoArgs(object, device_name);
    if (!device) {
        return ho_pass_on_refusal(operand, PyExc_TypeError, "does not say which device it is on");
    }
    const long type = PyTuple_Check(device) && PyTuple_GET_SIZE(device) == 2
                          ? PyLong_AsLong(PyTuple_GET_ITEM(device, 0))
                          : -1;
    if (type < 0) {
        PyErr_Clear();
        ho_refuse(operand, PyExc_TypeError,
                  "has a __dlpack_device__ that returned %R; it must return two ints", device);
    }
    Py_DECREF(device);
    return type < 0 ? -1 : type;
}

/* The producer makes the legacy default stream wait for the data. CUDA's is 1, and ROCm's 0. */
static PyObject *request_capsule(PyObject *method, ho_vendor_id vendor) {
    PyObject *options = vendor != HO_VENDORS ? Py_BuildValue("{s(ii)si}", "max_version", 1, 0,
                                                             "stream", vendor == HO_NVIDIA)
                                             : Py_BuildValue("{s(ii)}", "max_version", 1, 0);
    PyObject *capsule = options ? PyObject_VectorcallDict(method, NULL, 0, options) : NULL;
    if (options && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        if (PyDict_DelItemString(options, "max_version") == 0) {
            capsule = PyObject_VectorcallDict(method, NULL, 0, options);
        }
    }
    Py_XDECREF(options);
    return capsule;
}

static int import_by_method(ho_operand *operand, PyObject *object) {
    PyObject *method = ho_optional_attribute(object, dlpack_name);
    if (!method) {
        return PyErr_Occurred() ? -1 : 0;
    }
    const long type = claimed_type(operand, object);
    PyObject *capsule = type < 0 ? NULL : request_capsule(method, vendor_of(type));
    if (type >= 0 && !capsule) {
        ho_pass_on_refusal(operand, PyExc_TypeError, "cannot be shared through DLPack");
    }
    const int status = capsule ? consume_alone(operand, capsule) : -1;
    Py_XDECREF(capsule);
    Py_DECREF(method);
    if (status < 0) {
        return -1;
    }
    /* JAX's arrays are immutable, whatever their capsules say. */
    operand->writable = operand->writable && strncmp(Py_TYPE(object)->tp_name, "jax", 3) != 0;
    if (operand->device != HO_HOST) {
        operand->order = vendor_of(type) != HO_VENDORS ? HO_ORDER_READY : HO_ORDER_UNKNOWN;
        return ho_learn_stream(operand, object) < 0 ? -1 : 1;
    }
    return 1;
}

int ho_import_dlpack(ho_operand *operand, PyObject *object) {
    const int status = import_by_exchange(operand, object);
    return status ? status : import_by_method(operand, object);
}

int ho_init_dlpack(PyObject *Py_UNUSED(module)) {
    exchange_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    dlpack_name = PyUnicode_InternFromString("__dlpack__");
    device_name = PyUnicode_InternFromString("__dlpack_device__");
    return exchange_name && dlpack_name && device_name ? 0 : -1;
}
