/* Block scaling of host arrays on the GPU. A chunk is a slab: a range of the grid's first axis, and
 * so of each array. It has whole blocks along that axis, or lies within one. Such slabs go through
 * twice to be quantized: to be measured, with the host merging their maxima, and to be encoded. */
#include "gpu/pipeline.h"
#include "gpu/staged.h"

#include <stdlib.h>

/* What a lane holds: the parts, and then a maximum for each scale. */
enum { MAXIMA = HO_QUANTIZED_PARTS, REGIONS };

typedef struct {
    ho_grid grid;
    int64_t starts[REGIONS], counts[REGIONS], offsets[REGIONS + 1];
} slab;

typedef struct {
    const ho_quantize_plan *plan;
    ho_grid grid;
    int64_t next, thickness;
    ho_quantize_passes passes;
    bool finite_only;
    uint32_t *maxima;
    float factor;
    slab sent[HO_STAGING_LANES];
} staged;

static ho_grid_axis *first_axis(ho_grid *grid) { return grid->outer ? grid->axes : &grid->last; }

static int64_t size_in(const staged *job, int region) {
    return region == MAXIMA ? 4 : ho_format_size(job->plan->arrays[region].format);
}

static slab slab_of(const staged *job, int64_t start, int64_t thickness) {
    slab part = {.grid = job->grid};
    ho_grid *grid = &part.grid;
    const ho_grid_axis whole = *first_axis(grid), own = ho_axis_of(thickness, whole.block);
    const ho_format element = job->plan->how.element;
    *first_axis(grid) = own;
    ho_count_rows(grid);
    part.counts[HO_VALUES] = ho_grid_elements(grid);
    part.counts[HO_CODES] = ho_code_index(grid, element, grid->rows, 0);
    part.counts[HO_SCALES] = part.counts[MAXIMA] = ho_grid_blocks(grid);
    part.starts[HO_VALUES] = part.counts[HO_VALUES] / thickness * start;
    part.starts[HO_CODES] =
        grid->outer ? part.counts[HO_CODES] / thickness * start : ho_code_bytes(element, start);
    part.starts[HO_SCALES] = part.counts[HO_SCALES] / own.blocks * (start / whole.block);
    for (int k = 0; k < REGIONS; k++) {
        part.offsets[k + 1] =
            part.offsets[k] + ho_round_up(part.counts[k] * size_in(job, k), HO_VECTOR_BYTES);
    }
    return part;
}

/* The regions that go to the device, as bits; and those that come back. */
static unsigned inputs_of(ho_quantize_passes passes) {
    return passes == HO_DECODE               ? 1 << HO_CODES | 1 << HO_SCALES
           : passes == HO_MEASURE_AND_ENCODE ? 1 << HO_VALUES
                                             : 1 << HO_VALUES | 1 << MAXIMA;
}

static unsigned outputs_of(ho_quantize_passes passes) {
    return passes == HO_DECODE  ? 1 << HO_VALUES
           : passes & HO_ENCODE ? 1 << HO_CODES | 1 << HO_SCALES
                                : 1 << MAXIMA;
}

static bool send(void *context, const ho_lane *lane) {
    staged *job = context;
    const ho_grid_axis whole = *first_axis(&job->grid);
    int64_t thickness = ho_min(job->thickness, whole.length - job->next);
    if (job->thickness < whole.block) {
        thickness = ho_min(thickness, whole.block - job->next % whole.block);
    }
    if (thickness == 0) {
        return false;
    }
    slab *part = &job->sent[lane->number];
    *part = slab_of(job, job->next, thickness);
    job->next += thickness;
    ho_array arrays[REGIONS];
    int64_t sizes[REGIONS];
    for (int k = 0; k < REGIONS; k++) {
        sizes[k] = size_in(job, k);
        const ho_format format = k == MAXIMA ? HO_F32 : job->plan->arrays[k].format;
        arrays[k] = (ho_array){
            lane->device + part->offsets[k], format, false, 1, &part->counts[k], &sizes[k]};
        if (!(inputs_of(job->passes) >> k & 1)) {
            continue;
        }
        char *to = lane->host + part->offsets[k];
        if (k == MAXIMA) {
            memcpy(to, job->maxima + part->starts[HO_SCALES], (size_t)(part->counts[k] * sizes[k]));
        } else {
            ho_copy_range(to, &job->plan->arrays[k], part->starts[k], part->counts[k], false);
        }
        ho_lane_upload(lane, part->offsets[k], part->counts[k] * sizes[k]);
    }
    ho_quantize_launch p;
    ho_describe_quantize(&p, job->plan, &part->grid, arrays);
    p.factor = job->factor;
    p.finite_only = job->finite_only;
    p.first_index = (uint32_t)part->starts[HO_VALUES];
    p.maxima = (uint32_t *)arrays[MAXIMA].data;
    if (job->passes != HO_DECODE) {
        ho_queue_quantize(lane->call, lane->stream, &p, job->passes);
    } else {
        ho_queue_dequantize(lane->call, lane->stream, &p);
    }
    for (int k = 0; k < REGIONS; k++) {
        if (outputs_of(job->passes) >> k & 1) {
            ho_lane_download(lane, part->offsets[k], part->counts[k] * sizes[k]);
        }
    }
    return true;
}

static void receive(void *context, const ho_lane *lane) {
    const staged *job = context;
    const slab *part = &job->sent[lane->number];
    for (int k = 0; k < HO_QUANTIZED_PARTS; k++) {
        if (outputs_of(job->passes) >> k & 1) {
            ho_copy_range(lane->host + part->offsets[k], &job->plan->arrays[k], part->starts[k],
                          part->counts[k], true);
        }
    }
    const uint32_t *found = (const uint32_t *)(lane->host + part->offsets[MAXIMA]);
    for (int64_t i = 0; job->passes == HO_MEASURE && i < part->counts[MAXIMA]; i++) {
        uint32_t *most = &job->maxima[part->starts[HO_SCALES] + i];
        *most = found[i] > *most ? found[i] : *most;
    }
}

/* A slab is at least one index of the first axis. Along the last, it is whole vectors. */
static staged cut(const ho_quantize_plan *plan, ho_grid grid) {
    staged job = {plan, grid, .factor = plan->factor};
    const ho_grid_axis whole = *first_axis(&grid);
    const int64_t each = ho_ceil_div(slab_of(&job, 0, whole.length).offsets[REGIONS], whole.length);
    const int64_t fit = ho_max(ho_staging_bytes() / each, 1);
    const int64_t unit = fit >= whole.block ? whole.block : grid.outer ? 1 : HO_VECTOR_BYTES;
    job.thickness = ho_min(fit / unit * unit, whole.length);
    return job;
}

static void run(ho_gpu_call *call, staged job, ho_quantize_passes passes) {
    job.passes = passes;
    ho_run_pipeline(call, &(ho_pipeline){send, receive, &job,
                                         slab_of(&job, 0, job.thickness).offsets[REGIONS]});
}

void ho_staged_quantize(ho_gpu_call *call, const ho_quantize_plan *plan) {
    staged job = cut(plan, plan->grid);
    if (plan->global) {
        uint32_t maximum = 0;
        staged whole = cut(plan, ho_whole_grid(ho_grid_elements(&plan->grid)));
        whole.finite_only = true;
        whole.maxima = &maximum;
        run(call, whole, HO_MEASURE);
        ho_store_global_scale(plan, maximum);
        memcpy(&job.factor, plan->global, sizeof job.factor);
    }
    if (job.thickness >= first_axis(&job.grid)->block) {
        run(call, job, HO_MEASURE_AND_ENCODE);
        return;
    }
    if (!(job.maxima = calloc((size_t)ho_grid_blocks(&job.grid), sizeof *job.maxima))) {
        ho_gpu_fail(call, true, "out of memory on the host");
        return;
    }
    run(call, job, HO_MEASURE);
    run(call, job, HO_ENCODE);
    free(job.maxima);
}

void ho_staged_dequantize(ho_gpu_call *call, const ho_quantize_plan *plan) {
    run(call, cut(plan, plan->grid), HO_DECODE);
}
