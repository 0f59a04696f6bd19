#include "gpu/driver.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "gpu/images.h"
#include "runtime/platform.h"

enum {
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    NEEDS_NEWER_DRIVER = 36,
    NO_BINARY_FOR_GPU = 209,
    UNSUPPORTED_PTX = 222,
    DRIVER_MISMATCH = 803
};
/* Memory pools came with CUDA 11.2. */
enum { OLDEST_DRIVER = 11020 };

ho_driver_functions ho_driver;

/* `outcome` and `devices` are written once, under the mutex, before the state becomes SETTLED. */
enum { UNTRIED, STARTING, SETTLED };
static atomic_int state;
static ho_mutex mutex;
static ho_gpu_call outcome;
static int devices;

void ho_gpu_fail(ho_gpu_call *call, bool out_of_memory, const char *format, ...) {
    if (call->failed) {
        return;
    }
    call->failed = true;
    call->out_of_memory = out_of_memory;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(call->message, sizeof call->message, format, arguments);
    va_end(arguments);
}

static const char *advice(int status) {
    switch (status) {
    case HO_CU_OUT_OF_MEMORY: return ": out of memory on the GPU, or of pinned host memory";
    case NOT_INITIALIZED:
        return ": CUDA cannot be used after a fork if the parent had used it; start processes with "
               "'spawn'";
    case STUB_LIBRARY: return ": there is no CUDA driver, only the toolkit's stub for linking";
    case DRIVER_MISMATCH: return ": the CUDA driver's library and kernel module differ in version";
    case NEEDS_NEWER_DRIVER:
    case UNSUPPORTED_PTX: return ": the CUDA driver is too old";
    case HO_CU_NO_DEVICE: return ": there is no CUDA device";
    case NO_BINARY_FOR_GPU: return ": halfops was not built for this GPU; see HALFOPS_CUDA_ARCHS";
    default: return "";
    }
}

bool ho_gpu_check(ho_gpu_call *call, int status, const char *function) {
    if (status != HO_CU_SUCCESS) {
        const char *name;
        if (ho_driver.cuGetErrorName(status, &name) != HO_CU_SUCCESS) {
            name = "an unknown error";
        }
        ho_gpu_fail(call, status == HO_CU_OUT_OF_MEMORY, "%s failed with %s (%d)%s", function, name,
                    status, advice(status));
    }
    return status == HO_CU_SUCCESS;
}

static void load_functions(ho_gpu_call *call) {
#define SYMBOL(name, suffix, parameters) {#name suffix, offsetof(ho_driver_functions, name)},
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {HO_DRIVER_FUNCTIONS(SYMBOL)};

    void *library = ho_library_open(HO_CUDA_LIBRARY);
    if (!library) {
        ho_gpu_fail(call, false, "there is no CUDA driver: %s could not be loaded",
                    HO_CUDA_LIBRARY);
    }
    for (size_t i = 0; !call->failed && i < HO_COUNT_OF(symbols); i++) {
        void *address = ho_library_symbol(library, symbols[i].name);
        memcpy((char *)&ho_driver + symbols[i].offset, (const void *)&address, sizeof address);
        if (!address) {
            ho_gpu_fail(call, false, "the CUDA driver is too old: it lacks %s", symbols[i].name);
        }
    }
}

static void start(ho_gpu_call *call) {
    if (!ho_images.architectures[0]) {
        ho_gpu_fail(call, false,
                    "halfops was built without CUDA; install it again with nvcc on the PATH");
        return;
    }
    load_functions(call);
    int version = 0;
    const int needed = (int)ho_max(ho_images.toolkit_version, OLDEST_DRIVER);
    if (HO_CU(call, cuDriverGetVersion, &version) && version < needed) {
        ho_gpu_fail(call, false,
                    "the CUDA driver is too old: it supports CUDA %d.%d, and this build of halfops "
                    "needs %d.%d",
                    version / 1000, version % 1000 / 10, needed / 1000, needed % 1000 / 10);
    }
    if (HO_CU(call, cuInit, 0) && HO_CU(call, cuDeviceGetCount, &devices) && devices < 1) {
        ho_gpu_fail(call, false, "there is no CUDA device");
    }
}

int ho_driver_start(ho_gpu_call *call) {
    if (atomic_load(&state) != SETTLED) {
        int untried = UNTRIED;
        atomic_compare_exchange_strong(&state, &untried, STARTING);
        ho_mutex_lock(&mutex);
        if (atomic_load(&state) != SETTLED) {
            start(&outcome);
            atomic_store(&state, SETTLED);
        }
        ho_mutex_unlock(&mutex);
    }
    if (outcome.failed) {
        *call = outcome;
        return 0;
    }
    return devices;
}

/* The child fails every call before it reaches a lock, any of which may have been held. */
static void after_fork(void) {
    static const ho_gpu_call forked = {
        .failed = true,
        .message = "CUDA cannot be used after a fork, since the parent had used it; start "
                   "processes with 'spawn'",
    };
    if (atomic_load(&state) == STARTING || (atomic_load(&state) == SETTLED && !outcome.failed)) {
        outcome = forked;
        atomic_store(&state, SETTLED);
    }
}

void ho_driver_init(void) {
    ho_mutex_init(&mutex);
    ho_on_fork_in_child(after_fork);
}
