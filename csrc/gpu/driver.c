#include "gpu/driver.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "runtime/platform.h"

ho_driver_functions ho_driver;
const ho_gpu_vendor *ho_vendor = ho_vendors;

#define PLACE(name) #name, offsetof(ho_driver_functions, name)
#define COMMON_SYMBOLS(name, suffix, hip_name, parameters) {PLACE(name), {#name suffix, #hip_name}},
#define CUDA_SYMBOL(name, suffix, ...) {PLACE(name), {[HO_NVIDIA] = #name suffix}},
#define HIP_SYMBOL(name, suffix, ...) {PLACE(name), {[HO_AMD] = #name suffix}},
static const struct {
    const char *name;
    size_t offset;
    const char *symbols[HO_VENDORS];
} functions[] = {HO_DRIVER_FUNCTIONS(COMMON_SYMBOLS) HO_CUDA_FUNCTIONS(CUDA_SYMBOL)
                     HO_HIP_FUNCTIONS(HIP_SYMBOL)};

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
    case HO_CU_NOT_INITIALIZED:
        return ": CUDA cannot be used after a fork if the parent had used it; start processes with "
               "'spawn'";
    case HO_CU_STUB_LIBRARY:
        return ": there is no CUDA driver, only the toolkit's stub for linking";
    case HO_CU_DRIVER_MISMATCH:
        return ": the CUDA driver's library and kernel module differ in version";
    case HO_CU_NEEDS_NEWER_DRIVER:
    case HO_CU_UNSUPPORTED_PTX: return ": the CUDA driver is too old";
    case HO_CU_NO_BINARY_FOR_GPU:
        return ": halfops was not built for this GPU; see HALFOPS_CUDA_ARCHS";
    default: return "";
    }
}

void ho_forget_error(void) {
    if (ho_vendor->id == HO_AMD) {
        ho_driver.hipGetLastError();
    }
}

bool ho_gpu_check(ho_gpu_call *call, int status, const char *function) {
    if (status == HO_CU_SUCCESS) {
        return true;
    }
    const char *name;
    if (ho_vendor->id == HO_AMD) {
        name = ho_driver.hipGetErrorName(status);
        for (size_t i = 0; i < HO_COUNT_OF(functions); i++) {
            function =
                strcmp(function, functions[i].name) ? function : functions[i].symbols[HO_AMD];
        }
    } else if (ho_driver.cuGetErrorName(status, &name) != HO_CU_SUCCESS) {
        name = "an unknown error";
    }
    ho_forget_error();
    ho_gpu_fail(call, status == HO_CU_OUT_OF_MEMORY, "%s failed with %s (%d)%s", function, name,
                status, advice(status));
    return false;
}

/* PyTorch brings a HIP runtime of its own, and another would not know its memory or its streams. */
static void *find_library(void) {
    void *library = NULL;
    for (const char *const *name = ho_vendor->libraries; !library && *name; name++) {
        library = ho_library_loaded(*name);
    }
    for (const char *const *name = ho_vendor->libraries; !library && *name; name++) {
        library = ho_library_open(*name);
    }
    return library;
}

static void load_functions(ho_gpu_call *call) {
    void *library = find_library();
    if (!library) {
        ho_gpu_fail(call, false, "there is no %s driver: %s could not be loaded",
                    ho_vendor->toolkit, ho_vendor->libraries[0]);
    }
    for (size_t i = 0; !call->failed && i < HO_COUNT_OF(functions); i++) {
        const char *symbol = functions[i].symbols[ho_vendor->id];
        void *address = symbol ? ho_library_symbol(library, symbol) : NULL;
        memcpy((char *)&ho_driver + functions[i].offset, (const void *)&address, sizeof address);
        if (symbol && !address) {
            ho_gpu_fail(call, false, "the %s driver is too old: it lacks %s", ho_vendor->toolkit,
                        symbol);
        }
    }
}

static void start_vendor(ho_gpu_call *call) {
    const int major = ho_vendor->major_unit, minor = ho_vendor->minor_unit;
    const int needed = (int)ho_max((int64_t)ho_images[ho_vendor->id].toolkit_major * major,
                                   ho_vendor->oldest_driver);
    const char *toolkit = ho_vendor->toolkit;
    load_functions(call);
    int version = 0;
    if (HO_CU(call, cuDriverGetVersion, &version) && version < needed) {
        ho_gpu_fail(call, false,
                    "the %s driver is too old: it supports %s %d.%d, and this build of halfops "
                    "needs %d.%d",
                    toolkit, toolkit, version / major, version % major / minor, needed / major,
                    needed % major / minor);
    }
    if (call->failed) {
        return;
    }
    /* Without a device, ROCm 5 calls it an invalid one. */
    const int status = ho_driver.cuInit(0);
    if (status == HO_CU_NO_DEVICE || (status == HO_CU_INVALID_DEVICE && ho_vendor->id == HO_AMD) ||
        (ho_gpu_check(call, status, "cuInit") && HO_CU(call, cuDeviceGetCount, &devices) &&
         devices < 1)) {
        ho_forget_error();
        ho_gpu_fail(call, false, "there is no %s device", toolkit);
    }
}

static void start(ho_gpu_call *call) {
    if (!ho_images[HO_NVIDIA].architectures && !ho_images[HO_AMD].architectures) {
        ho_gpu_fail(call, false,
                    "halfops was built without CUDA; install it again with nvcc on the PATH, or "
                    "hipcc for an AMD GPU");
        return;
    }
    ho_gpu_call attempts[HO_VENDORS] = {0};
    for (int id = 0; id < HO_VENDORS; id++) {
        ho_vendor = &ho_vendors[id];
        if (ho_images[id].architectures) {
            start_vendor(&attempts[id]);
        } else {
            ho_gpu_fail(&attempts[id], false, "%s GPUs need a build of halfops with %s",
                        ho_vendor->maker, ho_vendor->compiler);
        }
        if (!attempts[id].failed) {
            return;
        }
    }
    ho_gpu_fail(call, false, "%s; %s", attempts[HO_NVIDIA].message, attempts[HO_AMD].message);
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
