/* Reductions of host arrays on the GPU. It gets a box of the input at a time and returns a partial
 * for each of the box's outputs; the host merges those and writes the results. */
#include "gpu/pipeline.h"
#include "gpu/staged.h"

#include <stdlib.h>

enum { SHORT = 16 };

typedef struct {
    const ho_reduce_plan *plan;
    bool by_columns;
    ho_boxes boxes;
    int64_t data_offset; /* The partials come first in a lane. */
    ho_box sent[HO_STAGING_LANES];
    ho_partial *running;
} staged;

static void load(const void *context, const ho_tile *tile) {
    const ho_reduce_plan *plan = context;
    ho_load_tile(tile, &plan->kept, &plan->reduced);
}

static bool send(void *context, const ho_lane *lane) {
    staged *job = context;
    const ho_reduce_plan *plan = job->plan;
    ho_tile tile;
    if (!ho_next_tile(&job->boxes, lane->host + job->data_offset, job->by_columns, &tile)) {
        return false;
    }
    const ho_box box = job->sent[lane->number] = tile.box;
    const int64_t size = ho_format_size(plan->how.in), shape[] = {box.count, box.length};
    const int64_t strides[] = {job->by_columns ? size : box.length * size,
                               job->by_columns ? box.count * size : size};
    const ho_array in = {lane->device + job->data_offset, plan->how.in, false, 2, shape, strides};
    const ho_array unwritten = {NULL, plan->how.out, false, 1, shape, strides};
    ho_reduce_plan on_device;
    ho_plan_reduction(&on_device, plan->how, &in, 2, &unwritten);
    ho_copy_in_parallel(load, plan, tile, (int)size);
    ho_lane_upload(lane, job->data_offset, box.count * box.length * size);
    ho_queue_reduction(lane->call, lane->stream, &on_device, (ho_partial *)lane->device);
    ho_lane_download(lane, 0, box.count * (int64_t)sizeof(ho_partial));
    return true;
}

static void receive(void *context, const ho_lane *lane) {
    const staged *job = context;
    const ho_box box = job->sent[lane->number];
    const ho_accumulation accumulation = job->plan->how.accumulation;
    for (int64_t j = 0; j < box.count; j++) {
        ho_partial partial = ((const ho_partial *)lane->host)[j];
        partial.count += accumulation == HO_ARG_EXTREME ? box.element : 0;
        job->running[j] = box.element ? ho_merge(accumulation, job->running[j], partial) : partial;
    }
    if (box.element + box.length == job->plan->length) {
        ho_write_results(job->plan, box.row, job->running, box.count);
    }
}

void ho_staged_reduce(ho_gpu_call *call, const ho_reduce_plan *plan) {
    if (plan->length == 0) {
        ho_write_empty_results(plan);
        return;
    }
    /* A quarter of a chunk is for the partials. */
    const int64_t bytes = ho_staging_bytes(), size = ho_format_size(plan->how.in);
    const int64_t elements = bytes / 4 * 3 / size,
                  most_outputs = ho_min(plan->outputs, bytes / 4 / (int64_t)sizeof(ho_partial));
    staged job = {.plan = plan,
                  .by_columns =
                      plan->length < SHORT || (plan->by_columns && plan->outputs >= SHORT)};
    const int64_t least_length = ho_min(plan->length, job.by_columns ? 256 : elements);
    job.boxes = (ho_boxes){.rows = plan->outputs, .row_length = plan->length};
    job.boxes.count = ho_min(most_outputs, ho_max(1, elements / least_length));
    job.boxes.length = ho_min(plan->length, elements / job.boxes.count);
    job.data_offset = job.boxes.count * (int64_t)sizeof(ho_partial);
    if (!(job.running = malloc((size_t)job.data_offset))) {
        ho_gpu_fail(call, true, "out of memory on the host");
        return;
    }
    ho_run_pipeline(call,
                    &(ho_pipeline){send, receive, &job,
                                   job.data_offset + job.boxes.count * job.boxes.length * size});
    free(job.running);
}
