/* softmax on the GPU, of device arrays and of host arrays. */
#include "gpu/pipeline.h"

#include "runtime/pool.h"

#define SOFTMAX_NAME(name, F, ...) "ho_" #name "_" #F,
static const char *const names[] = {HO_EACH_SOFTMAX(SOFTMAX_NAME)};

enum { COPY_TASK = 1 << 16 };

static bool has_vectors(const ho_softmax_plan *plan, int k) {
    const ho_array *starts = &plan->starts[k];
    const int size = ho_format_size(starts->format);
    uintptr_t bits = (uintptr_t)starts->data | (uintptr_t)(plan->length * size);
    for (int d = 0; d < starts->ndim; d++) {
        bits |= (uintptr_t)starts->strides[d];
    }
    return plan->steps[k] == size && ho_is_multiple(bits, HO_VECTOR_BYTES);
}

static void queue_softmax(ho_gpu_call *call, void *stream, const ho_softmax_plan *plan) {
    ho_softmax_launch p = {.rows = plan->rows,
                           .length = plan->length,
                           .by_columns = plan->by_columns,
                           .ndim = plan->dims.ndim};
    for (int k = 0; k < HO_SOFTMAX_OPERANDS; k++) {
        p.data[k] = plan->starts[k].data;
        p.steps[k] = plan->steps[k];
        for (int d = 0; d < p.ndim; d++) {
            p.axes[d].length = plan->dims.shape[d];
            p.axes[d].strides[k] = plan->dims.strides[k][d];
        }
    }
    const ho_format format = plan->starts[HO_SOFTMAX_X].format;
    const bool vectors = has_vectors(plan, HO_SOFTMAX_X) && has_vectors(plan, HO_SOFTMAX_OUT);
    const ho_gpu_kernel kernel =
        ho_gpu_load(call, HO_MODULE_SOFTMAX, names, 4 * (int)format + 2 * plan->log + vectors);
    const int batch = HO_SOFTMAX_BATCH * (vectors ? HO_VECTOR_BYTES / ho_format_size(format) : 1);
    p.along_bits =
        ho_choose_team(p.by_columns, p.rows, ho_ceil_div(p.length, batch), kernel.capacity);
    ho_gpu_launch(call, kernel, ho_ceil_div(p.rows, HO_BLOCK_THREADS >> p.along_bits), stream, &p,
                  sizeof p);
}

void ho_gpu_softmax(ho_gpu_call *call, const ho_softmax_plan *plan) {
    queue_softmax(call, HO_GPU_STREAM, plan);
}

/* A chunk is some whole rows, with the mask already applied, and is worked on in place. */
typedef struct {
    const ho_softmax_plan *plan;
    int64_t next, chunk_rows;
    ho_softmax_tile sent[HO_STAGING_LANES];
} staged;

typedef struct {
    const ho_softmax_plan *plan;
    ho_softmax_tile tile;
    int64_t rows;
    void (*copy)(const ho_softmax_plan *, ho_softmax_tile);
} tile_copy;

static unsigned copy_task(void *context, int64_t task) {
    const tile_copy *job = context;
    const int64_t done = task * job->rows;
    ho_softmax_tile part = job->tile;
    part.buffer += done * (part.by_columns ? 1 : part.pitch) *
                   ho_format_size(job->plan->starts[HO_SOFTMAX_X].format);
    part.first += done;
    part.count = ho_min(job->rows, part.count - done);
    job->copy(job->plan, part);
    return 0;
}

static void copy_tile(const ho_softmax_plan *plan, ho_softmax_tile tile,
                      void (*copy)(const ho_softmax_plan *, ho_softmax_tile)) {
    tile_copy job = {plan, tile, ho_max(COPY_TASK / plan->length, tile.by_columns ? 256 : 1), copy};
    ho_parallel(&(ho_work){copy_task, &job, ho_ceil_div(tile.count, job.rows),
                           0.2 * (double)(tile.count * plan->length), NULL});
}

static bool send_rows(void *context, const ho_lane *lane) {
    staged *job = context;
    const ho_softmax_plan *plan = job->plan;
    const int64_t count = ho_min(job->chunk_rows, plan->rows - job->next);
    if (count == 0) {
        return false;
    }
    const ho_softmax_tile tile = {lane->host, job->next, count,
                                  plan->by_columns ? count : plan->length, plan->by_columns};
    job->sent[lane->number] = tile;
    job->next += count;

    const ho_format format = plan->starts[HO_SOFTMAX_X].format;
    const int64_t size = ho_format_size(format), strides[] = {tile.pitch * size, size};
    const int64_t shape[] = {tile.by_columns ? plan->length : count, tile.pitch};
    const ho_array rows = {lane->device, format, false, 2, shape, strides};
    ho_softmax_plan on_device;
    ho_plan_softmax(&on_device, plan->log, (ho_array[]){rows, rows, {.format = HO_ABSENT}},
                    !tile.by_columns);
    copy_tile(plan, tile, ho_load_softmax_tile);
    ho_lane_upload(lane, 0, count * plan->length * size);
    queue_softmax(lane->call, lane->stream, &on_device);
    ho_lane_download(lane, 0, count * plan->length * size);
    return true;
}

static void receive_rows(void *context, const ho_lane *lane) {
    const staged *job = context;
    copy_tile(job->plan, job->sent[lane->number], ho_store_softmax_tile);
}

void ho_staged_softmax(ho_gpu_call *call, const ho_softmax_plan *plan) {
    const int64_t row_bytes = plan->length * ho_format_size(plan->starts[HO_SOFTMAX_X].format);
    staged job = {plan,
                  .chunk_rows = ho_min(plan->rows, ho_max(1, ho_staging_bytes() / row_bytes))};
    ho_run_pipeline(call,
                    &(ho_pipeline){send_rows, receive_rows, &job, job.chunk_rows * row_bytes});
}
