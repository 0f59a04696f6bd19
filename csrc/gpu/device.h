/* A device's context, memory, streams and kernels. Nothing here needs the GIL.
 *
 * All work on device arrays goes to the device's legacy default stream, which is also PyTorch's and
 * CuPy's default. So halfops' own arrays and scratch memory need no ordering among themselves. */
#ifndef HALFOPS_GPU_DEVICE_H
#define HALFOPS_GPU_DEVICE_H

#include "gpu/driver.h"
#include "gpu/images.h"
#include "gpu/kernels.h"
#include "runtime/platform.h"

#define HO_GPU_STREAM HO_CU_STREAM_LEGACY

/* Call once, before anything else here. It does not touch the driver. */
void ho_gpu_init(void);

/* The architectures that the kernels were compiled for; empty in a build without CUDA. */
const char *ho_gpu_architectures(void);
/* How often the kernel at this place in the table has been launched. */
int64_t ho_gpu_launches(int index);

/* These two start a call of their own, which needs no end. With no device, it fails and says why.
 */
int ho_gpu_count(ho_gpu_call *call);
int ho_gpu_of_pointer(ho_gpu_call *call, const void *pointer);

/* Takes the device for this thread and makes its primary context current. Always end a call, even
 * if it failed to begin. ho_gpu_end returns whether all went well. */
void ho_gpu_begin(ho_gpu_call *call, int device);
bool ho_gpu_end(ho_gpu_call *call);

/* In stream order. Freeing works after a failure too. */
void *ho_gpu_allocate(ho_gpu_call *call, int64_t bytes);
void ho_gpu_free(ho_gpu_call *call, void *memory, int64_t bytes);

/* Makes work queued from now on in stream `then` wait for what is in stream `first`. */
void ho_gpu_order(ho_gpu_call *call, void *first, void *then);
/* Block until halfops' stream, or every stream of the device, is idle. They work after a failure.
 */
void ho_gpu_wait(ho_gpu_call *call);
void ho_gpu_wait_for_all(ho_gpu_call *call);

/* Copy dense memory, and return when the host's may be touched again. */
void ho_gpu_upload(ho_gpu_call *call, void *to, const void *from, int64_t bytes);
void ho_gpu_download(ho_gpu_call *call, void *to, const void *from, int64_t bytes);

/* The rest is for the other files of this folder. */

enum { HO_STAGING_LANES = 3 };

typedef struct {
    int index; /* in the table */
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
    void *modules[HO_MAX_MODULES];
    ho_gpu_kernel kernels[HO_KERNEL_COUNT];
    ho_gpu_lane lanes[HO_STAGING_LANES];
};

/* The kernel at this place in the table. Loaded on first use. */
ho_gpu_kernel ho_gpu_load(ho_gpu_call *call, int index);

void ho_gpu_launch(ho_gpu_call *call, ho_gpu_kernel kernel, int64_t blocks, void *stream,
                   void *parameters, size_t bytes);

/* Memory for the work in one stream. Freeing NULL does nothing, and works after a failure. */
void *ho_gpu_scratch(ho_gpu_call *call, int64_t bytes, void *stream);
void ho_gpu_free_scratch(ho_gpu_call *call, void *memory, void *stream);

#endif
