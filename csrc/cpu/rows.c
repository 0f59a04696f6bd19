/* A strip is one row, or with `by_columns` one row in each lane. A strip that fits the cache goes
 * to the kernel whole. A longer one is cut into segments and those into pieces, by its length
 * alone, and is read twice: to summarize each piece, and to finish it. */
#include "cpu/rows.h"

#include <stdlib.h>

#include "runtime/dispatch.h"
#include "runtime/pool.h"

/* In elements: a task, and the short rows that go to the kernel together. */
enum { TASK = 1 << 13, BATCH = 2048 };
/* In elements: the terms that are kept on the stack, and the longest whole strip, which is a large
 * vocabulary. */
enum { STACK_KEPT = 1 << 13, LONGEST_WHOLE = 1 << 18 };
enum { PIECE = 1 << 14, STACK_BYTES = PIECE * sizeof(float), OUT_OF_MEMORY = 1 };
/* Segments are tasks of their own only while their partials take little memory. */
enum { SEGMENT_PIECES = 4, MAX_SEGMENTS = 128, MAX_PARTIALS = 1 << 15 };

typedef struct {
    const ho_row_plan *plan;
    bool by_columns;
    bool contiguous; /* Whole steps of a row can be used where they lie. */
    int64_t batch_rows, task_rows;
    int64_t piece_length, segment_length, segments;
    ho_partial *partials; /* [segments][rows], and after the merge [rows] */
} row_job;

static int64_t count_steps(const row_job *job, int64_t length) {
    return job->by_columns ? length : ho_ceil_div(length, HO_STRIP_WIDTH);
}

static bool is_in_place(const row_job *job, int64_t length) {
    return job->contiguous && length % HO_STRIP_WIDTH == 0;
}

/* `strips` has the passes, the partials and the room for terms. Returns how many rows were done. */
static int64_t run_in_place(const row_job *job, ho_box box, ho_strips *strips) {
    const ho_row_plan *plan = job->plan;
    const ho_array *x = &plan->starts[HO_ROW_X];
    /* The kernel fetches the output and the next strip ahead. */
    const ho_array *out = strips->passes & HO_FINISH ? &plan->starts[HO_ROW_OUT] : x;
    const int64_t size = ho_format_size(x->format);
    const int last = x->ndim - 1;
    strips->x = x->data + ho_offset(x, box.row) + box.element * size;
    strips->out = out->data + ho_offset(out, box.row) + box.element * size;
    strips->x_stride = box.length < plan->length ? box.length * size : x->strides[last];
    strips->out_stride = out->strides[last];
    strips->count = (int)ho_min(box.count, x->shape[last] - box.row % x->shape[last]);
    ho_cpu()->rows[plan->rule][x->format](strips);
    return strips->count;
}

static void run_in_buffer(const row_job *job, ho_box box, ho_strips *strips, char *buffer) {
    static const uint8_t nothing_shown[HO_STRIP_WIDTH];
    const ho_row_plan *plan = job->plan;
    const ho_format format = plan->starts[HO_ROW_X].format;
    const int64_t size = ho_format_size(format), elements = strips->steps * HO_STRIP_WIDTH;
    if (job->by_columns && box.count < HO_STRIP_WIDTH) {
        memset(buffer, 0, (size_t)(elements * size));
    }
    for (int64_t s = 1; !job->by_columns && s <= box.count; s++) {
        ho_hide(format, buffer + (s * elements - HO_STRIP_WIDTH) * size, nothing_shown,
                HO_STRIP_WIDTH);
    }
    const ho_tile tile = {buffer, box, job->by_columns ? HO_STRIP_WIDTH : elements,
                          job->by_columns};
    strips->x = strips->out = buffer;
    strips->x_stride = strips->out_stride = job->by_columns ? 0 : elements * size;
    strips->count = job->by_columns ? 1 : (int)box.count;
    ho_load_rows(plan, &tile);
    ho_cpu()->rows[plan->rule][format](strips);
    if (strips->passes & HO_FINISH) {
        ho_store_rows(plan, &tile);
    }
}

/* Does the box's first rows, at least a strip of them, and returns how many. */
static int64_t run_box(const row_job *job, ho_box box, ho_strips strips, char *buffer) {
    strips.steps = count_steps(job, box.length);
    strips.joined = !job->by_columns;
    if (is_in_place(job, box.length)) {
        return run_in_place(job, box, &strips);
    }
    run_in_buffer(job, box, &strips, buffer);
    return box.count;
}

static unsigned whole_strips_task(void *context, int64_t task) {
    _Static_assert(BATCH * sizeof(float) <= STACK_BYTES && (int)BATCH <= STACK_KEPT,
                   "only a single strip may need the heap");
    const row_job *job = context;
    const ho_row_plan *plan = job->plan;
    const int64_t elements = count_steps(job, plan->length) * HO_STRIP_WIDTH;
    const int64_t bytes = elements * ho_format_size(plan->starts[HO_ROW_X].format);
    _Alignas(64) char small[STACK_BYTES];
    char *buffer =
        is_in_place(job, plan->length) || bytes <= STACK_BYTES ? small : malloc((size_t)bytes);
    if (!buffer) {
        return OUT_OF_MEMORY;
    }
    _Alignas(64) float few_kept[STACK_KEPT];
    float *kept = elements <= STACK_KEPT           ? few_kept
                  : ho_row(plan->rule).needs_terms ? malloc((size_t)elements * sizeof *kept)
                                                   : NULL;
    const int64_t end = ho_min((task + 1) * job->task_rows, plan->rows);
    for (int64_t row = task * job->task_rows; row < end;) {
        const ho_box box = {row, ho_min(job->batch_rows, end - row), 0, plan->length};
        row += run_box(job, box, (ho_strips){.passes = HO_BOTH_PASSES, .kept = kept}, buffer);
    }
    if (kept != few_kept) {
        free(kept);
    }
    if (buffer != small) {
        free(buffer);
    }
    return 0;
}

/* A split strip has a partial for each of its rows, padding included, in the kernel's order. */
static void merge_rows(const row_job *job, ho_partial *totals, const ho_partial *next) {
    for (int64_t j = 0; j < job->batch_rows; j++) {
        totals[j] = ho_merge(ho_row(job->plan->rule).statistic, totals[j], next[j]);
    }
}

/* One pass over a segment of a strip, which writes or reads its partials. */
static void run_segment(const row_job *job, int64_t strip, int64_t segment, ho_row_passes pass,
                        ho_partial *totals) {
    _Alignas(64) char buffer[STACK_BYTES];
    ho_partial next[HO_STRIP_WIDTH];
    const int64_t start = segment * job->segment_length,
                  end = ho_min(start + job->segment_length, job->plan->length);
    const int64_t row = strip * job->batch_rows;
    ho_box box = {row, ho_min(job->batch_rows, job->plan->rows - row), start, 0};
    for (; box.element < end; box.element += box.length) {
        const bool merges = pass == HO_SUMMARIZE && box.element > start;
        box.length = ho_min(job->piece_length, end - box.element);
        run_box(job, box, (ho_strips){.passes = pass, .partials = merges ? next : totals}, buffer);
        if (merges) {
            merge_rows(job, totals, next);
        }
    }
}

static unsigned long_strip_task(void *context, int64_t strip) {
    const row_job *job = context;
    ho_partial totals[HO_STRIP_WIDTH], next[HO_STRIP_WIDTH];
    run_segment(job, strip, 0, HO_SUMMARIZE, totals);
    for (int64_t segment = 1; segment < job->segments; segment++) {
        run_segment(job, strip, segment, HO_SUMMARIZE, next);
        merge_rows(job, totals, next);
    }
    for (int64_t segment = 0; segment < job->segments; segment++) {
        run_segment(job, strip, segment, HO_FINISH, totals);
    }
    return 0;
}

static int64_t padded_rows(const row_job *job) {
    return ho_round_up(job->plan->rows, job->batch_rows);
}

static unsigned summarize_task(void *context, int64_t task) {
    const row_job *job = context;
    const int64_t strip = task / job->segments, segment = task % job->segments;
    run_segment(job, strip, segment, HO_SUMMARIZE,
                job->partials + segment * padded_rows(job) + strip * job->batch_rows);
    return 0;
}

static unsigned merge_task(void *context, int64_t strip) {
    const row_job *job = context;
    ho_partial *totals = job->partials + strip * job->batch_rows;
    for (int64_t segment = 1; segment < job->segments; segment++) {
        merge_rows(job, totals, totals + segment * padded_rows(job));
    }
    return 0;
}

static unsigned finish_task(void *context, int64_t task) {
    const row_job *job = context;
    const int64_t strip = task / job->segments;
    run_segment(job, strip, task % job->segments, HO_FINISH,
                job->partials + strip * job->batch_rows);
    return 0;
}

/* Both ways merge the same pieces in the same order, and so give the same bits. */
static unsigned run_split(row_job *job, ho_work work) {
    const int64_t length = job->plan->length;
    job->piece_length = PIECE / job->batch_rows;
    job->segment_length =
        job->piece_length *
        ho_max(SEGMENT_PIECES, ho_ceil_div(length, MAX_SEGMENTS * job->piece_length));
    job->segments = ho_ceil_div(length, job->segment_length);
    const int64_t strips = padded_rows(job) / job->batch_rows,
                  partials = padded_rows(job) * job->segments;
    if (partials > MAX_PARTIALS ||
        !(job->partials = malloc((size_t)partials * sizeof *job->partials))) {
        work.run = long_strip_task;
        work.tasks = strips;
        return ho_parallel(&work);
    }
    work.run = summarize_task;
    work.tasks = strips * job->segments;
    unsigned flags = ho_parallel(&work);
    if (!flags) {
        ho_parallel(&(ho_work){merge_task, job, strips, 10.0 * (double)partials, NULL});
        work.run = finish_task;
        flags = ho_parallel(&work);
    }
    free(job->partials);
    return flags;
}

ho_outcome ho_cpu_rows(const ho_row_plan *plan, bool (*interrupted)(void)) {
    const int64_t half = HO_STRIP_WIDTH / 2;
    row_job job = {plan,
                   .by_columns = plan->rows >= half && (plan->by_columns || plan->length < half)};
    job.contiguous = !job.by_columns && plan->starts[HO_ROW_MASK].format == HO_ABSENT;
    for (int k = HO_ROW_X; k <= HO_ROW_OUT; k++) {
        job.contiguous = job.contiguous && !plan->starts[k].swapped &&
                         plan->steps[k] == ho_format_size(plan->starts[k].format);
    }
    const int64_t steps = count_steps(&job, plan->length);
    job.batch_rows = job.by_columns
                         ? HO_STRIP_WIDTH
                         : ho_min(ho_max(BATCH / HO_STRIP_WIDTH / steps, 1), HO_STRIP_WIDTH);
    job.task_rows = ho_round_up(ho_ceil_div(TASK, plan->length), job.batch_rows);
    const ho_work work = {whole_strips_task, &job, ho_ceil_div(plan->rows, job.task_rows),
                          0.6 * (double)(plan->rows * plan->length), interrupted};
    const unsigned flags =
        steps > LONGEST_WHOLE / HO_STRIP_WIDTH ? run_split(&job, work) : ho_parallel(&work);
    return flags & HO_INTERRUPTED ? HO_STOPPED : flags ? HO_NO_MEMORY : HO_DONE;
}
