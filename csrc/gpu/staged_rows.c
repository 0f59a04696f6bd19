/* Row functions of host arrays on the GPU. A chunk has the mask already applied, and is worked on
 * in place. It is some whole rows, or a piece of one that is longer than a chunk. Such rows go
 * through twice: to be summarized, with the host merging the pieces, and to be finished. */
#include "gpu/pipeline.h"
#include "gpu/staged.h"

#include <stdlib.h>

/* In a lane, a piece's partial comes before it. */
enum { PARTIAL_BYTES = HO_LINE_BYTES };

typedef struct {
    const ho_row_plan *plan;
    ho_row_passes passes;
    int64_t offset; /* of the elements in a lane */
    ho_boxes boxes;
    ho_tile sent[HO_STAGING_LANES];
    ho_partial *totals; /* for each row, if they go in pieces */
} staged;

static void load(const void *plan, const ho_tile *tile) { ho_load_rows(plan, tile); }
static void store(const void *plan, const ho_tile *tile) { ho_store_rows(plan, tile); }

static bool send(void *context, const ho_lane *lane) {
    staged *job = context;
    const ho_row_plan *plan = job->plan;
    ho_tile *tile = &job->sent[lane->number];
    if (!ho_next_tile(&job->boxes, lane->host + job->offset, plan->by_columns && !job->totals,
                      tile)) {
        return false;
    }
    const ho_format format = plan->starts[HO_ROW_X].format;
    const int64_t size = ho_format_size(format), strides[] = {tile->pitch * size, size};
    const int64_t shape[] = {ho_tile_lines(*tile), tile->pitch}, bytes = shape[0] * strides[0];
    const ho_array rows = {lane->device + job->offset, format, false, 2, shape, strides};
    ho_row_plan on_device;
    ho_plan_rows(&on_device, plan->rule, (ho_array[]){rows, rows, {.format = HO_ABSENT}},
                 !tile->by_columns);
    if (job->totals) {
        *(ho_partial *)lane->host = job->totals[tile->box.row];
    }
    ho_copy_in_parallel(load, plan, *tile, (int)size);
    ho_lane_upload(lane, 0, job->offset + bytes);
    ho_queue_rows(lane->call, lane->stream, &on_device, job->passes, (ho_partial *)lane->device);
    if (job->passes & HO_FINISH) {
        ho_lane_download(lane, job->offset, bytes);
    } else {
        ho_lane_download(lane, 0, sizeof(ho_partial));
    }
    return true;
}

static void receive(void *context, const ho_lane *lane) {
    const staged *job = context;
    const ho_tile tile = job->sent[lane->number];
    if (job->passes & HO_FINISH) {
        ho_copy_in_parallel(store, job->plan, tile,
                            ho_format_size(job->plan->starts[HO_ROW_OUT].format));
        return;
    }
    const ho_partial piece = *(const ho_partial *)lane->host;
    ho_partial *total = &job->totals[tile.box.row];
    *total = tile.box.element ? ho_merge(ho_row(job->plan->rule).statistic, *total, piece) : piece;
}

static void run(ho_gpu_call *call, staged job, ho_row_passes passes) {
    const int64_t bytes =
        job.boxes.count * job.boxes.length * ho_format_size(job.plan->starts[HO_ROW_X].format);
    job.passes = passes;
    ho_run_pipeline(call, &(ho_pipeline){send, receive, &job, job.offset + bytes});
}

void ho_staged_rows(ho_gpu_call *call, const ho_row_plan *plan) {
    const int64_t bytes = ho_staging_bytes(), size = ho_format_size(plan->starts[HO_ROW_X].format);
    staged job = {plan, .boxes = {plan->rows, plan->length, 1, .length = plan->length},
                  .passes = HO_BOTH_PASSES};
    if (plan->length * size <= bytes) {
        job.boxes.count = ho_min(plan->rows, bytes / (plan->length * size));
        run(call, job, HO_BOTH_PASSES);
        return;
    }
    job.offset = PARTIAL_BYTES;
    job.boxes.length = (bytes - PARTIAL_BYTES) / HO_VECTOR_BYTES * HO_VECTOR_BYTES / size;
    if (!(job.totals = calloc((size_t)plan->rows, sizeof *job.totals))) {
        ho_gpu_fail(call, true, "out of memory on the host");
        return;
    }
    run(call, job, HO_SUMMARIZE);
    run(call, job, HO_FINISH);
    free(job.totals);
}
