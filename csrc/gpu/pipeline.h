/* Chunks of host data on their way through a GPU. Each of a few lanes has a stream, a pinned buffer
 * and a device buffer, so one chunk is filled while another is copied and a third computed. */
#ifndef HALFOPS_GPU_PIPELINE_H
#define HALFOPS_GPU_PIPELINE_H

#include "gpu/memory.h"
#include "plan/copy.h"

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
/* Sets it, and returns the previous one. */
enum { HO_MIN_STAGING_BYTES = 4096 };
int64_t ho_set_staging_bytes(int64_t bytes);

/* Allocates all its memory before the first `send`, unless the call can be `interrupted`: it then
 * empties the lanes and pauses now and then. */
void ho_run_pipeline(ho_gpu_call *call, const ho_pipeline *pipeline);

void ho_lane_upload(const ho_lane *lane, int64_t offset, int64_t bytes);
void ho_lane_download(const ho_lane *lane, int64_t offset, int64_t bytes);

/* Cuts `rows` rows of `row_length` elements into boxes of up to `count` by `length`. */
typedef struct {
    int64_t rows, row_length, count, length;
    int64_t next_row, next_element;
} ho_boxes;

/* The next box, as a dense tile in the buffer. False if none is left. */
bool ho_next_tile(ho_boxes *boxes, char *buffer, bool by_columns, ho_tile *tile);

/* Calls `copy` on parts of a tile, whose elements have `size` bytes, on the thread pool: one core
 * cannot keep up with PCIe. */
void ho_copy_in_parallel(void (*copy)(const void *context, const ho_tile *part),
                         const void *context, ho_tile tile, int size);

/* ho_gather, or with `out` ho_scatter, in the same way. */
void ho_copy_range(char *buffer, const ho_array *array, int64_t start, int64_t count, bool out);

#endif
