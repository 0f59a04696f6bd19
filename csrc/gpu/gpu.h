/* The CUDA back end, as the Python layer sees it. Nothing here needs the GIL.
 *
 * All work on device arrays goes to the device's legacy default stream, which is also PyTorch's and
 * CuPy's default. So halfops' own arrays and scratch memory need no ordering among themselves. */
#ifndef HALFOPS_GPU_GPU_H
#define HALFOPS_GPU_GPU_H

#include "core/map.h"
#include "gpu/driver_api.h"
#include "cpu/reduce.h"
#include "cpu/rows.h"
#include "plan/step.h"
#include "cpu/weighted_sum.h"

#define HO_GPU_STREAM HO_CU_STREAM_LEGACY

typedef struct ho_gpu ho_gpu;

/* A run of operations on one device. The first failure is kept, and makes the rest do nothing. */
typedef struct {
    ho_gpu *gpu;
    bool failed, out_of_memory;
    char message[256];
} ho_gpu_call;

/* Call once, before anything else here. It does not touch the driver. */
void ho_gpu_init(void);

/* The architectures that the kernels were compiled for; empty in a build without CUDA. */
const char *ho_gpu_architectures(void);
int64_t ho_gpu_launches(void);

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

/* Queue work on device arrays, which are aligned to their elements. */
void ho_gpu_reduce(ho_gpu_call *call, const ho_reduce_plan *plan);
void ho_gpu_softmax(ho_gpu_call *call, const ho_softmax_plan *plan);
void ho_gpu_map(ho_gpu_call *call, const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS]);
void ho_gpu_weighted_sum(ho_gpu_call *call, const ho_weighted_sum *sum);
void ho_gpu_steps(ho_gpu_call *call, const ho_step_job *jobs, int64_t count);

/* The same for host arrays, a chunk at a time. They return when the results are in place. */
void ho_staged_reduce(ho_gpu_call *call, const ho_reduce_plan *plan);
void ho_staged_softmax(ho_gpu_call *call, const ho_softmax_plan *plan);
void ho_staged_map(ho_gpu_call *call, const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS]);
void ho_staged_steps(ho_gpu_call *call, const ho_step_job *jobs, int64_t count);

/* Sets the size of a chunk, and returns the previous one. */
enum { HO_MIN_STAGING_BYTES = 4096 };
int64_t ho_set_staging_bytes(int64_t bytes);

#endif
