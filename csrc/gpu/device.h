/* The inside of the CUDA back end: the loaded driver, each device's state, and launches. */
#ifndef HALFOPS_GPU_DEVICE_H
#define HALFOPS_GPU_DEVICE_H

#include "core/launch.h"
#include "gpu/gpu.h"
#include "runtime/platform.h"

#define HO_DRIVER_POINTER(name, suffix, parameters)                                                \
    int(*name) parameters; // NOLINT(bugprone-macro-parentheses)
typedef struct {
    HO_DRIVER_FUNCTIONS(HO_DRIVER_POINTER)
} ho_driver_functions;
extern ho_driver_functions ho_driver;

/* Loads and starts the driver on first use. Returns the number of devices, or fails the call. */
int ho_driver_start(ho_gpu_call *call);
void ho_driver_init(void);

void ho_gpu_fail(ho_gpu_call *call, bool out_of_memory, const char *format, ...);
/* Fails the call unless `status` is success. Returns whether it is. */
bool ho_gpu_check(ho_gpu_call *call, int status, const char *function);

/* Call the driver and check the status: unless the call has failed, or, to clean up, anyway. */
#define HO_CU(call, function, ...)                                                                 \
    ((call)->failed ? false : HO_CU_ANYWAY(call, function, __VA_ARGS__))
#define HO_CU_ANYWAY(call, function, ...)                                                          \
    ho_gpu_check(call, ho_driver.function(__VA_ARGS__), #function)

/* The compiled kernels, one module for each file in cuda/. setup.py generates the definition. */
typedef struct {
    const char *architectures;
    int toolkit_version; /* 1000 * major */
    struct {
        const char *name;
        const void *image;
    } modules[8];
} ho_gpu_images;
extern const ho_gpu_images ho_images;

typedef enum {
    HO_MODULE_MAP,
    HO_MODULE_REDUCE,
    HO_MODULE_STEP,
    HO_MODULE_SOFTMAX,
    HO_MODULES
} ho_module;
enum { HO_MAX_KERNELS = 64, HO_STAGING_LANES = 3 };

typedef struct {
    void *function;
    int64_t capacity; /* blocks that the device runs at once */
} ho_gpu_kernel;

typedef struct {
    void *stream, *pinned;
    int64_t pinned_bytes;
} ho_gpu_lane;

/* Made on first use and kept for the life of the process. The mutex guards the rest. */
struct ho_gpu {
    ho_mutex mutex;
    bool ready, current;
    int ordinal, handle, multiprocessors;
    void *context, *pool, *event;
    size_t total_bytes;
    int64_t large_bytes; /* in large allocations that are in use */
    void *modules[HO_MODULES];
    ho_gpu_kernel kernels[HO_MODULES][HO_MAX_KERNELS];
    ho_gpu_lane lanes[HO_STAGING_LANES];
};

/* Kernel `index` of a module, whose kernels have these names. Loaded on first use. */
ho_gpu_kernel ho_gpu_load(ho_gpu_call *call, ho_module module, const char *const *names, int index);

void ho_gpu_launch(ho_gpu_call *call, ho_gpu_kernel kernel, int64_t blocks, void *stream,
                   void *parameters, size_t bytes);

/* Memory for the work in one stream. Freeing NULL does nothing, and works after a failure. */
void *ho_gpu_scratch(ho_gpu_call *call, int64_t bytes, void *stream);
void ho_gpu_free_scratch(ho_gpu_call *call, void *memory, void *stream);

/* Whether an address, or a stride, is a multiple of `bytes`. */
HO_INLINE bool ho_is_multiple(uintptr_t value, int64_t bytes) {
    return value % (uint64_t)bytes == 0;
}

/* `lanes` threads could each work alone on `batches` batches. Returns the bits of the number that
 * should share each such job. */
int ho_choose_team(bool by_columns, int64_t lanes, int64_t batches, int64_t capacity);

/* What ho_gpu_reduce, ho_gpu_map and ho_gpu_steps do, on any stream. With `partials`, a reduction
 * writes one for each output in place of the results. */
void ho_queue_reduction(ho_gpu_call *call, void *stream, const ho_reduce_plan *plan,
                        ho_partial *partials);
void ho_queue_map(ho_gpu_call *call, void *stream, const ho_map *map, const ho_array *arrays,
                  uint32_t first_index);
/* `table` is device memory for an ho_step_item for each job, which are then all dense; or NULL. */
void ho_queue_steps(ho_gpu_call *call, void *stream, const ho_step_job *jobs, int64_t count,
                    void *table);

/* Loads the kernel for dense arrays of this form, so that queueing it cannot run out of memory. */
void ho_load_step(ho_gpu_call *call, ho_step_form form);

#endif
