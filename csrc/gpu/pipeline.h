/* Chunks of host data on their way through a GPU. Each of a few lanes has a stream, a pinned buffer
 * and a device buffer, so one chunk is filled while another is copied and a third computed. */
#ifndef HALFOPS_GPU_PIPELINE_H
#define HALFOPS_GPU_PIPELINE_H

#include "gpu/device.h"

/* The two buffers have the same size, and a chunk lies at the same offsets in both. */
typedef struct {
    ho_gpu_call *call;
    int number;
    void *stream;
    char *host, *device;
} ho_lane;

typedef struct {
    /* Fills the lane with the next chunk and queues its copies and kernels. False if none is left.
     */
    bool (*send)(void *context, const ho_lane *lane);
    /* Takes the results of the lane's chunk. Chunks come back in the order they were sent. */
    void (*receive)(void *context, const ho_lane *lane);
    void *context;
    int64_t bytes; /* that a lane needs */
} ho_pipeline;

/* The size that chunks should keep to. */
int64_t ho_staging_bytes(void);

/* Allocates all its memory before the first `send`. */
void ho_run_pipeline(ho_gpu_call *call, const ho_pipeline *pipeline);

void ho_lane_upload(const ho_lane *lane, int64_t offset, int64_t bytes);
void ho_lane_download(const ho_lane *lane, int64_t offset, int64_t bytes);

/* ho_gather, or with `scatter` ho_scatter, on the thread pool: one core cannot keep up with PCIe.
 */
void ho_copy_in_parallel(char *buffer, const ho_array *array, int64_t start, int64_t count,
                         bool scatter);

#endif
