#include "gpu/device.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_DEVICES = 64 };
/* Allocations from this size up move the pool's limit; see keep_spare_memory. */
enum { LARGE = 1 << 24 };

static ho_gpu gpus[MAX_DEVICES];
static atomic_int_fast64_t launches[HO_KERNEL_COUNT];

void ho_gpu_init(void) {
    ho_driver_init();
    for (int i = 0; i < MAX_DEVICES; i++) {
        ho_mutex_init(&gpus[i].mutex);
    }
}

const char *ho_gpu_architectures(void) { return ho_images.architectures; }
int64_t ho_gpu_launches(int index) { return atomic_load(&launches[index]); }

int ho_gpu_count(ho_gpu_call *call) {
    call->gpu = NULL;
    call->failed = call->out_of_memory = false;
    return (int)ho_min(ho_driver_start(call), MAX_DEVICES);
}

int ho_gpu_of_pointer(ho_gpu_call *call, const void *pointer) {
    int ordinal = 0;
    ho_gpu_count(call);
    HO_CU(call, cuPointerGetAttribute, &ordinal, HO_CU_POINTER_DEVICE_ORDINAL, pointer);
    return ordinal;
}

/* The pool keeps freed memory for the next call, up to an eighth of the device's. The driver gives
 * the rest back when a stream is next waited for. */
static void keep_spare_memory(ho_gpu_call *call) {
    const ho_gpu *gpu = call->gpu;
    uint64_t threshold = (uint64_t)gpu->large_bytes + gpu->total_bytes / 8;
    HO_CU(call, cuMemPoolSetAttribute, gpu->pool, HO_CU_POOL_RELEASE_THRESHOLD, &threshold);
}

/* What was made before a failure is kept for the next attempt. */
static void finish_setup(ho_gpu_call *call) {
    ho_gpu *gpu = call->gpu;
    const ho_cu_pool_properties properties = {.allocation_type = HO_CU_ALLOCATION_PINNED,
                                              .location_type = HO_CU_LOCATION_DEVICE,
                                              .location_id = gpu->ordinal};
    void *made;
    HO_CU(call, cuDeviceGetAttribute, &gpu->multiprocessors, HO_CU_MULTIPROCESSOR_COUNT,
          gpu->handle);
    HO_CU(call, cuDeviceTotalMem, &gpu->total_bytes, gpu->handle);
    if (!gpu->event && HO_CU(call, cuEventCreate, &made, HO_CU_EVENT_DISABLE_TIMING)) {
        gpu->event = made;
    }
    if (!gpu->pool && HO_CU(call, cuMemPoolCreate, &made, &properties)) {
        gpu->pool = made;
    }
    keep_spare_memory(call);
    gpu->ready = !call->failed;
}

void ho_gpu_begin(ho_gpu_call *call, int device) {
    const int count = ho_gpu_count(call);
    if (device >= count) {
        ho_gpu_fail(call, false, "there is no CUDA device %d: this machine has %d, numbered from 0",
                    device, count);
        return;
    }
    ho_gpu *gpu = call->gpu = &gpus[device];
    ho_mutex_lock(&gpu->mutex);
    void *context;
    if (!gpu->context && HO_CU(call, cuDeviceGet, &gpu->handle, device) &&
        HO_CU(call, cuDevicePrimaryCtxRetain, &context, gpu->handle)) {
        gpu->context = context;
        gpu->ordinal = device;
    }
    gpu->current = HO_CU(call, cuCtxPushCurrent, gpu->context);
    if (!gpu->ready) {
        finish_setup(call);
    }
}

static bool has_context(const ho_gpu_call *call) { return call->gpu && call->gpu->current; }

bool ho_gpu_end(ho_gpu_call *call) {
    void *context;
    if (has_context(call)) {
        HO_CU_ANYWAY(call, cuCtxPopCurrent, &context);
    }
    if (call->gpu) {
        ho_mutex_unlock(&call->gpu->mutex);
    }
    return !call->failed;
}

void *ho_gpu_scratch(ho_gpu_call *call, int64_t bytes, void *stream) {
    void *memory;
    return bytes > 0 && HO_CU(call, cuMemAllocFromPoolAsync, &memory, (size_t)bytes,
                              call->gpu->pool, stream)
               ? memory
               : NULL;
}

void ho_gpu_free_scratch(ho_gpu_call *call, void *memory, void *stream) {
    if (memory && has_context(call)) {
        HO_CU_ANYWAY(call, cuMemFreeAsync, memory, stream);
    }
}

static void account(ho_gpu_call *call, const void *memory, int64_t change) {
    if (memory && call->gpu && ho_abs(change) >= LARGE) {
        call->gpu->large_bytes += change;
        keep_spare_memory(call);
    }
}

void *ho_gpu_allocate(ho_gpu_call *call, int64_t bytes) {
    void *memory = ho_gpu_scratch(call, bytes, HO_GPU_STREAM);
    account(call, memory, bytes);
    return memory;
}

void ho_gpu_free(ho_gpu_call *call, void *memory, int64_t bytes) {
    ho_gpu_free_scratch(call, memory, HO_GPU_STREAM);
    account(call, memory, -bytes);
}

/* A wait captures the event as it is at that moment, so one event serves for good. */
void ho_gpu_order(ho_gpu_call *call, void *first, void *then) {
    HO_CU(call, cuEventRecord, call->gpu->event, first);
    HO_CU(call, cuStreamWaitEvent, then, call->gpu->event, 0);
}

void ho_gpu_wait(ho_gpu_call *call) {
    if (has_context(call)) {
        HO_CU_ANYWAY(call, cuStreamSynchronize, HO_GPU_STREAM);
    }
}

void ho_gpu_wait_for_all(ho_gpu_call *call) {
    if (has_context(call)) {
        ho_gpu_check(call, ho_driver.cuCtxSynchronize(), "cuCtxSynchronize");
    }
}

/* The host's memory may be pinned, and is then read or written after the driver has returned. */
void ho_gpu_upload(ho_gpu_call *call, void *to, const void *from, int64_t bytes) {
    if (bytes > 0 && HO_CU(call, cuMemcpyHtoDAsync, to, from, (size_t)bytes, HO_GPU_STREAM)) {
        ho_gpu_wait(call);
    }
}

void ho_gpu_download(ho_gpu_call *call, void *to, const void *from, int64_t bytes) {
    if (bytes > 0 && HO_CU(call, cuMemcpyDtoHAsync, to, from, (size_t)bytes, HO_GPU_STREAM)) {
        ho_gpu_wait(call);
    }
}

static void *load_module(ho_gpu_call *call, const char *name) {
    size_t i = 0;
    while (strcmp(ho_images.modules[i].name, name) != 0) {
        i++;
    }
    void *loaded;
    if (!call->gpu->modules[i] &&
        HO_CU(call, cuModuleLoadData, &loaded, ho_images.modules[i].image)) {
        call->gpu->modules[i] = loaded;
    }
    return call->gpu->modules[i];
}

ho_gpu_kernel ho_gpu_load(ho_gpu_call *call, int index) {
    ho_gpu_kernel *kernel = &call->gpu->kernels[index];
    if (!kernel->function) {
        const ho_kernel_row *row = &ho_kernel_rows[index];
        void *module = load_module(call, row->module), *function;
        int resident;
        if (!HO_CU(call, cuModuleGetFunction, &function, module, row->name) ||
            !HO_CU(call, cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function,
                   HO_BLOCK_THREADS, 0)) {
            return (ho_gpu_kernel){index, NULL, 1};
        }
        const int64_t capacity = ho_max(1, (int64_t)resident * call->gpu->multiprocessors);
        *kernel = (ho_gpu_kernel){index, function, capacity};
    }
    return *kernel;
}

void ho_gpu_launch(ho_gpu_call *call, ho_gpu_kernel kernel, int64_t blocks, void *stream,
                   void *parameters, size_t bytes) {
    void *extra[] = {HO_CU_LAUNCH_BUFFER_POINTER, parameters, HO_CU_LAUNCH_BUFFER_SIZE, &bytes,
                     NULL};
    if (blocks > INT32_MAX) {
        ho_gpu_fail(call, false, "the arrays have more elements than one CUDA launch can take");
    }
    if (HO_CU(call, cuLaunchKernel, kernel.function, (unsigned)blocks, 1, 1, HO_BLOCK_THREADS, 1, 1,
              0, stream, NULL, extra)) {
        atomic_fetch_add_explicit(&launches[kernel.index], 1, memory_order_relaxed);
    }
}
