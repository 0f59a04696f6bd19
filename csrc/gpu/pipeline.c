#include "gpu/pipeline.h"

#include <stdatomic.h>

#include "plan/copy.h"
#include "runtime/pool.h"

enum { COPY_TASK = 1 << 16 };

static atomic_int_fast64_t staging_bytes = 16 << 20;

int64_t ho_staging_bytes(void) { return atomic_load(&staging_bytes); }
int64_t ho_set_staging_bytes(int64_t bytes) { return atomic_exchange(&staging_bytes, bytes); }

/* Pinning takes milliseconds, so the buffers are kept, and grow by doubling. */
static ho_lane open_lane(ho_gpu_call *call, int number, int64_t bytes) {
    ho_gpu_lane *kept = &call->gpu->lanes[number];
    void *made;
    if (!kept->stream && HO_CU(call, cuStreamCreate, &made, HO_CU_STREAM_NON_BLOCKING)) {
        kept->stream = made;
    }
    if (kept->pinned && kept->pinned_bytes < bytes && !call->failed) {
        /* It may be gone even if the driver reports an error. */
        HO_CU(call, cuMemFreeHost, kept->pinned);
        kept->pinned = NULL;
    }
    int64_t size = 1 << 20;
    while (size < bytes) {
        size *= 2;
    }
    if (!kept->pinned && HO_CU(call, cuMemHostAlloc, &made, (size_t)size, 0)) {
        kept->pinned = made;
        kept->pinned_bytes = size;
    }
    return (ho_lane){call, number, kept->stream, kept->pinned,
                     ho_gpu_scratch(call, bytes, kept->stream)};
}

void ho_run_pipeline(ho_gpu_call *call, const ho_pipeline *pipeline) {
    ho_lane lanes[HO_STAGING_LANES];
    for (int i = 0; i < HO_STAGING_LANES; i++) {
        lanes[i] = open_lane(call, i, pipeline->bytes);
    }
    const ho_fp_state saved = ho_fp_enter();
    bool more = true;
    for (int64_t sent = 0, received = 0; !call->failed && (more || received < sent);) {
        if (more && sent - received < HO_STAGING_LANES) {
            more = pipeline->send(pipeline->context, &lanes[sent % HO_STAGING_LANES]);
            sent += more;
        } else {
            const ho_lane *lane = &lanes[received++ % HO_STAGING_LANES];
            if (HO_CU(call, cuStreamSynchronize, lane->stream)) {
                pipeline->receive(pipeline->context, lane);
            }
        }
    }
    ho_fp_leave(saved);
    for (const ho_lane *lane = lanes; lane < lanes + HO_STAGING_LANES; lane++) {
        ho_gpu_free_scratch(call, lane->device, lane->stream);
        /* After a failure, copies may still be using the pinned buffer. */
        if (call->failed && lane->device) {
            HO_CU_ANYWAY(call, cuStreamSynchronize, lane->stream);
        }
    }
}

void ho_lane_upload(const ho_lane *lane, int64_t offset, int64_t bytes) {
    HO_CU(lane->call, cuMemcpyHtoDAsync, lane->device + offset, lane->host + offset, (size_t)bytes,
          lane->stream);
}

void ho_lane_download(const ho_lane *lane, int64_t offset, int64_t bytes) {
    HO_CU(lane->call, cuMemcpyDtoHAsync, lane->host + offset, lane->device + offset, (size_t)bytes,
          lane->stream);
}

typedef struct {
    char *buffer;
    const ho_array *array;
    int64_t start, count;
    bool scatter;
} copy_job;

static unsigned copy_task(void *context, int64_t task) {
    const copy_job *job = context;
    const int64_t done = task * COPY_TASK, count = ho_min(COPY_TASK, job->count - done);
    char *buffer = job->buffer + done * ho_format_size(job->array->format);
    if (job->scatter) {
        ho_scatter(job->array, job->start + done, buffer, count);
    } else {
        ho_gather(buffer, job->array, job->start + done, count);
    }
    return 0;
}

void ho_copy_in_parallel(char *buffer, const ho_array *array, int64_t start, int64_t count,
                         bool scatter) {
    copy_job job = {buffer, array, start, count, scatter};
    ho_parallel(
        &(ho_work){copy_task, &job, ho_ceil_div(count, COPY_TASK), 0.2 * (double)count, NULL});
}
