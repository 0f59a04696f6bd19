#include "cpu/step.h"

#include "cpu/state_blocks.h"
#include "cpu/walk.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

/* Tasks are equal ranges of a line on which the parameters follow one another. Before each is a gap
 * for what starting on it costs, in elements. */
enum { TASK = 1 << 13, GAP = 8 * HO_RANDOM_GROUP };

typedef struct {
    const ho_step_job *jobs;
    int64_t count;
} job_list;

static void step_block(const ho_block *block, const void *context) {
    const ho_step_job *job = context;
    ho_cpu()->step(&job->form, &job->scalars, block);
}

static void step_range(const ho_step_job *job, int64_t start, int64_t end) {
    if (job->blocks.row) {
        ho_cpu_state_blocks(job, start, end);
        return;
    }
    if (job->dense) {
        ho_block block = {.count = end - start, .first_index = (uint32_t)start};
        for (int slot = 0; slot < HO_SLOTS; slot++) {
            const ho_array *array = &job->arrays[slot];
            block.data[slot] =
                array->data ? array->data + start * ho_format_size(array->format) : NULL;
        }
        step_block(&block, job);
        return;
    }
    ho_walk walk;
    ho_walk_plan(&walk, job->arrays, HO_SLOTS, job->form.stochastic ? HO_INDEXED : HO_ANY_ORDER);
    ho_walk_range(&walk, start, end, &(ho_visitor){step_block, job, ~0u, HO_STEP_WRITES, 0});
}

static unsigned step_task(void *context, int64_t task) {
    const job_list *list = context;
    const int64_t from = task * TASK, to = from + TASK;
    int64_t low = 0, high = list->count;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        *(list->jobs[middle].position <= from ? &low : &high) = middle;
    }
    for (const ho_step_job *job = list->jobs + low;
         job < list->jobs + list->count && job->position < to; job++) {
        const int64_t start = ho_max(from - job->position, 0),
                      end = ho_min(to - job->position, job->count);
        if (start < end) {
            step_range(job, start, end);
        }
    }
    return 0;
}

/* Never interrupted: that would leave some parameters a step ahead of the others. */
void ho_cpu_steps(ho_step_job *jobs, int64_t count) {
    job_list list = {jobs, count};
    int64_t length = 0;
    for (int64_t i = 0; i < count; i++) {
        jobs[i].position = length + (i ? GAP : 0);
        length = jobs[i].position + ho_round_up(jobs[i].count, HO_RANDOM_GROUP);
    }
    ho_parallel(
        &(ho_work){step_task, &list, ho_ceil_div(length, TASK), 0.5 * (double)length, NULL});
}
