#include "ops/softmax.h"

#include <stdlib.h>

#include "runtime/dispatch.h"
#include "runtime/pool.h"

enum { TASK = 1 << 14, MASK_BLOCK = 1024, STACK_BYTES = 1 << 16, OUT_OF_MEMORY = 1 };

void ho_plan_softmax(ho_softmax_plan *plan, bool log, const ho_array arrays[HO_SOFTMAX_OPERANDS],
                     int axis) {
    const ho_array *x = &arrays[HO_SOFTMAX_X];
    plan->log = log;
    plan->length = x->shape[axis];
    plan->dims.ndim = x->ndim;
    memcpy(plan->dims.shape, x->shape, (size_t)x->ndim * sizeof *x->shape);
    plan->dims.shape[axis] = 1;
    plan->rows = ho_count(x->ndim, plan->dims.shape);
    for (int k = 0; k < HO_SOFTMAX_OPERANDS; k++) {
        ho_broadcast_strides(&arrays[k], x->ndim, plan->dims.strides[k]);
        plan->steps[k] = plan->dims.strides[k][axis];
    }
    ho_simplify(&plan->dims, (1 << HO_SOFTMAX_OPERANDS) - 1, true);
    for (int k = 0; k < HO_SOFTMAX_OPERANDS; k++) {
        plan->starts[k] = ho_view(&arrays[k], &plan->dims, k);
    }
    const int64_t across = ho_abs(plan->dims.strides[HO_SOFTMAX_X][plan->dims.ndim - 1]);
    plan->by_columns = across != 0 && across < ho_abs(plan->steps[HO_SOFTMAX_X]);
}

/* Line i of a tile in operand k: an array, and a range of its elements. */
typedef struct {
    ho_array array;
    int64_t start, count;
    char *buffer;
} line;

static line line_of(const ho_softmax_plan *plan, ho_softmax_tile tile, int k, int64_t i) {
    const ho_array *starts = &plan->starts[k];
    char *buffer = tile.buffer + i * tile.pitch * ho_format_size(plan->starts[HO_SOFTMAX_X].format);
    if (tile.by_columns) {
        line across = {*starts, tile.first, tile.count, buffer};
        across.array.data += i * plan->steps[k];
        return across;
    }
    char *data = starts->data + ho_offset(starts, tile.first + i);
    return (line){{data, starts->format, starts->swapped, 1, &plan->length, &plan->steps[k]},
                  0,
                  plan->length,
                  buffer};
}

HO_INLINE void hide_sized(char *restrict values, const uint8_t *restrict shown, int64_t count,
                          uint32_t hidden, size_t size) {
    for (int64_t i = 0; i < count; i++) {
        if (size == 2) {
            ((uint16_t *)values)[i] = shown[i] ? ((uint16_t *)values)[i] : (uint16_t)hidden;
        } else {
            ((uint32_t *)values)[i] = shown[i] ? ((uint32_t *)values)[i] : hidden;
        }
    }
}

/* Puts -inf wherever `shown` is 0. */
static void hide(ho_format format, char *values, const uint8_t *shown, int64_t count) {
    if (format == HO_F32) {
        hide_sized(values, shown, count, ho_f32_bits(-INFINITY), 4);
    } else {
        hide_sized(values, shown, count, format == HO_BF16 ? 0xff80 : 0xfc00, 2);
    }
}

void ho_load_softmax_tile(const ho_softmax_plan *plan, ho_softmax_tile tile) {
    const ho_format format = plan->starts[HO_SOFTMAX_X].format;
    for (int64_t i = 0; i < (tile.by_columns ? plan->length : tile.count); i++) {
        const line x = line_of(plan, tile, HO_SOFTMAX_X, i);
        ho_gather(x.buffer, &x.array, x.start, x.count);
        for (int64_t done = 0; plan->starts[HO_SOFTMAX_MASK].format != HO_ABSENT && done < x.count;
             done += MASK_BLOCK) {
            const line mask = line_of(plan, tile, HO_SOFTMAX_MASK, i);
            const int64_t count = ho_min(MASK_BLOCK, x.count - done);
            uint8_t shown[MASK_BLOCK];
            ho_gather(shown, &mask.array, mask.start + done, count);
            hide(format, x.buffer + done * ho_format_size(format), shown, count);
        }
    }
}

void ho_store_softmax_tile(const ho_softmax_plan *plan, ho_softmax_tile tile) {
    for (int64_t i = 0; i < (tile.by_columns ? plan->length : tile.count); i++) {
        const line out = line_of(plan, tile, HO_SOFTMAX_OUT, i);
        ho_scatter(&out.array, out.start, out.buffer, out.count);
    }
}

/* A strip is one row, or with `by_columns` one row in each lane. */
typedef struct {
    const ho_softmax_plan *plan;
    bool by_columns, in_place;
    int64_t steps, task_rows;
} softmax_job;

static unsigned softmax_task(void *context, int64_t task) {
    static const uint8_t nothing_shown[HO_STRIP_WIDTH];
    const softmax_job *job = context;
    const ho_softmax_plan *plan = job->plan;
    const ho_array *x = &plan->starts[HO_SOFTMAX_X], *out = &plan->starts[HO_SOFTMAX_OUT];
    const int64_t size = ho_format_size(x->format), bytes = job->steps * HO_STRIP_WIDTH * size;
    _Alignas(64) char small[STACK_BYTES];
    char *buffer = job->in_place || bytes <= STACK_BYTES ? small : malloc((size_t)bytes);
    if (!buffer) {
        return OUT_OF_MEMORY;
    }
    const int64_t end = ho_min((task + 1) * job->task_rows, plan->rows),
                  width = job->by_columns ? HO_STRIP_WIDTH : 1;
    for (int64_t row = task * job->task_rows; row < end; row += width) {
        const ho_softmax_tile tile = {buffer, row, ho_min(width, end - row), HO_STRIP_WIDTH,
                                      job->by_columns};
        ho_strip strip = {buffer, buffer, job->steps, !job->by_columns};
        if (job->in_place) {
            strip.x = x->data + ho_offset(x, row);
            strip.out = out->data + ho_offset(out, row);
        } else {
            if (!job->by_columns) {
                hide(x->format, buffer + bytes - HO_STRIP_WIDTH * size, nothing_shown,
                     HO_STRIP_WIDTH);
            } else if (tile.count < width) {
                memset(buffer, 0, (size_t)bytes);
            }
            ho_load_softmax_tile(plan, tile);
        }
        ho_cpu()->softmax[plan->log][x->format](&strip);
        if (!job->in_place) {
            ho_store_softmax_tile(plan, tile);
        }
    }
    if (buffer != small) {
        free(buffer);
    }
    return 0;
}

ho_outcome ho_cpu_softmax(const ho_softmax_plan *plan, bool (*interrupted)(void)) {
    const int64_t half = HO_STRIP_WIDTH / 2;
    softmax_job job = {plan, .by_columns =
                                 plan->rows >= half && (plan->by_columns || plan->length < half)};
    job.in_place = !job.by_columns && plan->length % HO_STRIP_WIDTH == 0 &&
                   plan->starts[HO_SOFTMAX_MASK].format == HO_ABSENT;
    for (int k = HO_SOFTMAX_X; k <= HO_SOFTMAX_OUT; k++) {
        job.in_place = job.in_place && !plan->starts[k].swapped &&
                       plan->steps[k] == ho_format_size(plan->starts[k].format);
    }
    job.steps = job.by_columns ? plan->length : ho_ceil_div(plan->length, HO_STRIP_WIDTH);
    job.task_rows =
        ho_round_up(ho_ceil_div(TASK, plan->length), job.by_columns ? HO_STRIP_WIDTH : 1);
    const ho_work work = {softmax_task, &job, ho_ceil_div(plan->rows, job.task_rows),
                          0.6 * (double)(plan->rows * plan->length), interrupted};
    const unsigned flags = ho_parallel(&work);
    return flags & HO_INTERRUPTED ? HO_STOPPED : flags ? HO_NO_MEMORY : HO_DONE;
}
