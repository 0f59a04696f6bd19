/* Reductions of host arrays on the GPU. It gets a box of the input at a time and returns a partial
 * for each of the box's outputs; the host merges those and writes the results. */
#include "gpu/pipeline.h"

#include <stdlib.h>

#include "runtime/pool.h"

enum { GATHER_TASK = 1 << 16, SHORT = 16 };

typedef struct {
    const ho_reduce_plan *plan;
    bool by_columns;
    int64_t box_count, box_length;
    int64_t data_offset; /* The partials come first in a lane. */
    ho_box next, sent[HO_STAGING_LANES];
    ho_partial *running;
} staged;

typedef struct {
    const staged *job;
    ho_box box;
    char *buffer;
    bool cut_outputs;
    int64_t piece;
} box_copy;

static unsigned gather_task(void *context, int64_t task) {
    const box_copy *copy = context;
    const bool by_columns = copy->job->by_columns;
    const int64_t done = task * copy->piece,
                  pitch = by_columns ? copy->box.count : copy->box.length;
    ho_box part = copy->box;
    int64_t *extent = copy->cut_outputs ? &part.count : &part.length;
    *(copy->cut_outputs ? &part.output : &part.element) += done;
    *extent = ho_min(copy->piece, *extent - done);
    const int64_t offset = done * (copy->cut_outputs == by_columns ? 1 : pitch);
    ho_gather_box(copy->buffer + offset * ho_format_size(copy->job->plan->how.in), copy->job->plan,
                  part, by_columns, pitch);
    return 0;
}

static void gather_box(const staged *job, ho_box box, char *buffer) {
    /* Cuts between the lines that are copied, if there are enough of them. */
    const int64_t lines = job->by_columns ? box.length : box.count;
    const bool cut_outputs = (lines >= SHORT) != job->by_columns;
    const int64_t cut = cut_outputs ? box.count : box.length,
                  other = cut_outputs ? box.length : box.count;
    box_copy copy = {job, box, buffer, cut_outputs, ho_ceil_div(GATHER_TASK, other)};
    ho_parallel(&(ho_work){gather_task, &copy, ho_ceil_div(cut, copy.piece),
                           0.2 * (double)(cut * other), NULL});
}

static bool send(void *context, const ho_lane *lane) {
    staged *job = context;
    const ho_reduce_plan *plan = job->plan;
    ho_box box = job->next;
    if (box.output == plan->outputs) {
        return false;
    }
    box.count = ho_min(job->box_count, plan->outputs - box.output);
    box.length = ho_min(job->box_length, plan->length - box.element);
    job->sent[lane->number] = box;
    job->next.element = (box.element + box.length) % plan->length;
    job->next.output += job->next.element ? 0 : box.count;

    const int64_t size = ho_format_size(plan->how.in), shape[] = {box.count, box.length};
    const int64_t strides[] = {job->by_columns ? size : box.length * size,
                               job->by_columns ? box.count * size : size};
    const ho_array in = {lane->device + job->data_offset, plan->how.in, false, 2, shape, strides};
    const ho_array unwritten = {NULL, plan->how.out, false, 1, shape, strides};
    ho_reduce_plan on_device;
    ho_plan_reduction(&on_device, plan->how, &in, 2, &unwritten);
    gather_box(job, box, lane->host + job->data_offset);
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
        ho_write_results(job->plan, box.output, job->running, box.count);
    }
}

void ho_staged_reduce(ho_gpu_call *call, const ho_reduce_plan *plan) {
    if (plan->length == 0) {
        ho_cpu_reduce(plan, NULL); /* There is nothing to send. */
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
    job.box_count = ho_min(most_outputs, ho_max(1, elements / least_length));
    job.box_length = ho_min(plan->length, elements / job.box_count);
    job.data_offset = job.box_count * (int64_t)sizeof(ho_partial);
    if (!(job.running = malloc((size_t)job.data_offset))) {
        ho_gpu_fail(call, true, "out of memory on the host");
        return;
    }
    ho_run_pipeline(call, &(ho_pipeline){send, receive, &job,
                                         job.data_offset + job.box_count * job.box_length * size});
    free(job.running);
}
