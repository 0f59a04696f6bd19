#include "cpu/rows.h"

#include <stdlib.h>

#include "plan/copy.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

/* In elements: a task, and the short rows that go to the kernel together. */
enum { TASK = 1 << 13, BATCH = 2048 };
/* The exponentials that are kept on the stack, and at most: those of a large vocabulary. */
enum { STACK_KEPT = 1 << 13, MOST_KEPT = 1 << 18 };
enum { MASK_BLOCK = 1024, STACK_BYTES = 1 << 16, OUT_OF_MEMORY = 1 };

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
HO_INLINE void hide(ho_format format, char *values, const uint8_t *shown, int64_t count) {
    if (format == HO_F32) {
        hide_sized(values, shown, count, ho_f32_bits(-INFINITY), 4);
    } else {
        hide_sized(values, shown, count, format == HO_BF16 ? 0xff80 : 0xfc00, 2);
    }
}

/* Copies a tile whose lines are contiguous and evenly spaced in operand k, or returns false. */
HO_INLINE bool copy_even_lines(const ho_softmax_plan *plan, ho_softmax_tile tile, int k) {
    const ho_array *starts = &plan->starts[k];
    const int64_t size = ho_format_size(starts->format), run = starts->shape[starts->ndim - 1];
    const int64_t across = starts->strides[starts->ndim - 1], along = plan->steps[k];
    if (starts->swapped || (tile.by_columns ? across : along) != size ||
        tile.first % run + tile.count > run) {
        return false;
    }
    const int64_t lines = tile.by_columns ? plan->length : tile.count,
                  stride = tile.by_columns ? along : across;
    const int64_t bytes = (tile.by_columns ? tile.count : plan->length) * size;
    char *const first = starts->data + ho_offset(starts, tile.first);
    for (int64_t i = 0; i < lines; i++) {
        char *in_array = first + i * stride, *in_buffer = tile.buffer + i * tile.pitch * size;
        /* No hardware prefetcher follows a column from page to page. */
        HO_PREFETCH(in_array, 16 * stride + bytes / 2);
        HO_PREFETCH(in_array, 16 * stride + bytes - 1);
        memcpy(k == HO_SOFTMAX_X ? in_buffer : in_array, k == HO_SOFTMAX_X ? in_array : in_buffer,
               (size_t)bytes);
    }
    return true;
}

void ho_load_softmax_tile(const ho_softmax_plan *plan, ho_softmax_tile tile) {
    const ho_format format = plan->starts[HO_SOFTMAX_X].format;
    if (plan->starts[HO_SOFTMAX_MASK].format == HO_ABSENT &&
        copy_even_lines(plan, tile, HO_SOFTMAX_X)) {
        return;
    }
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
    if (copy_even_lines(plan, tile, HO_SOFTMAX_OUT)) {
        return;
    }
    for (int64_t i = 0; i < (tile.by_columns ? plan->length : tile.count); i++) {
        const line out = line_of(plan, tile, HO_SOFTMAX_OUT, i);
        ho_scatter(&out.array, out.start, out.buffer, out.count);
    }
}

/* A strip is one row, or with `by_columns` one row in each lane. */
typedef struct {
    const ho_softmax_plan *plan;
    bool by_columns, in_place;
    int64_t steps, batch_rows, task_rows;
} softmax_job;

HO_INLINE void pad_step(ho_format format, char *step) {
    static const uint8_t nothing_shown[HO_STRIP_WIDTH];
    hide(format, step, nothing_shown, HO_STRIP_WIDTH);
}

/* Each of these does up to `count` rows from `row`, and returns how many. */

static int64_t run_in_place(const softmax_job *job, int64_t row, int64_t count, float *kept) {
    const ho_softmax_plan *plan = job->plan;
    const ho_array *x = &plan->starts[HO_SOFTMAX_X], *out = &plan->starts[HO_SOFTMAX_OUT];
    const int last = x->ndim - 1;
    count = ho_min(count, x->shape[last] - row % x->shape[last]);
    ho_cpu()->softmax[plan->log][x->format](
        &(ho_strips){x->data + ho_offset(x, row), out->data + ho_offset(out, row), x->strides[last],
                     out->strides[last], job->steps, (int)count, true, kept});
    return count;
}

static int64_t run_in_buffer(const softmax_job *job, int64_t row, int64_t count, float *kept,
                             char *buffer) {
    const ho_softmax_plan *plan = job->plan;
    const ho_format format = plan->starts[HO_SOFTMAX_X].format;
    const int64_t size = ho_format_size(format), elements = job->steps * HO_STRIP_WIDTH;
    if (job->by_columns && count < HO_STRIP_WIDTH) {
        memset(buffer, 0, (size_t)(elements * size));
    }
    for (int64_t s = 1; !job->by_columns && s <= count; s++) {
        pad_step(format, buffer + (s * elements - HO_STRIP_WIDTH) * size);
    }
    const ho_softmax_tile tile = {buffer, row, count, job->by_columns ? HO_STRIP_WIDTH : elements,
                                  job->by_columns};
    const int64_t stride = job->by_columns ? 0 : elements * size;
    ho_load_softmax_tile(plan, tile);
    ho_cpu()->softmax[plan->log][format](&(ho_strips){buffer, buffer, stride, stride, job->steps,
                                                      job->by_columns ? 1 : (int)count,
                                                      !job->by_columns, kept});
    ho_store_softmax_tile(plan, tile);
    return count;
}

static unsigned softmax_task(void *context, int64_t task) {
    _Static_assert(BATCH * sizeof(float) <= STACK_BYTES && (int)BATCH <= STACK_KEPT,
                   "only a single strip may need the heap");
    const softmax_job *job = context;
    const int64_t bytes =
        job->steps * HO_STRIP_WIDTH * ho_format_size(job->plan->starts[HO_SOFTMAX_X].format);
    _Alignas(64) char small[STACK_BYTES];
    char *buffer = job->in_place || bytes <= STACK_BYTES ? small : malloc((size_t)bytes);
    if (!buffer) {
        return OUT_OF_MEMORY;
    }
    _Alignas(64) float few_kept[STACK_KEPT];
    const int64_t elements = job->steps * HO_STRIP_WIDTH;
    float *kept = elements <= STACK_KEPT ? few_kept
                  : elements <= MOST_KEPT && !job->plan->log
                      ? malloc((size_t)elements * sizeof *kept)
                      : NULL;
    const int64_t end = ho_min((task + 1) * job->task_rows, job->plan->rows);
    for (int64_t row = task * job->task_rows; row < end;) {
        const int64_t count = ho_min(job->batch_rows, end - row);
        row += job->in_place ? run_in_place(job, row, count, kept)
                             : run_in_buffer(job, row, count, kept, buffer);
    }
    if (kept != few_kept) {
        free(kept);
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
    job.batch_rows = job.by_columns
                         ? HO_STRIP_WIDTH
                         : ho_min(ho_max(BATCH / HO_STRIP_WIDTH / job.steps, 1), HO_STRIP_WIDTH);
    job.task_rows = ho_round_up(ho_ceil_div(TASK, plan->length), job.batch_rows);
    const ho_work work = {softmax_task, &job, ho_ceil_div(plan->rows, job.task_rows),
                          0.6 * (double)(plan->rows * plan->length), interrupted};
    const unsigned flags = ho_parallel(&work);
    return flags & HO_INTERRUPTED ? HO_STOPPED : flags ? HO_NO_MEMORY : HO_DONE;
}
