#include "python/array/gpu_error.h"

int ho_raise_gpu_error(const ho_gpu_call *call) {
    if (!call->stopped) {
        PyErr_SetString(call->out_of_memory ? PyExc_MemoryError : PyExc_RuntimeError,
                        call->message);
    }
    return -1;
}
