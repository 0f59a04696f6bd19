#include "cpu/step.h"

#include "cpu/walk.h"
#include "runtime/dispatch.h"
#include "runtime/platform.h"
#include "runtime/pool.h"

/* Tasks are equal ranges of a line on which the parameters follow one another. Before each is a gap
 * for what starting on it costs, in elements. */
enum { TASK = 1 << 13, GAP = 8 * HO_BLOCK_GRAIN };

ho_step_scalars ho_make_step_scalars(const ho_hyperparameters *hyper, int64_t step) {
    const ho_fp_state saved = ho_fp_enter();
    const bool decoupled = hyper->decoupled_weight_decay;
    ho_step_scalars scalars = {
        .grad_scale = (float)(hyper->maximize ? -hyper->grad_scale : hyper->grad_scale),
        .grad_decay = decoupled ? 0 : (float)hyper->weight_decay,
        .param_scale = decoupled ? (float)(1 - hyper->lr * hyper->weight_decay) : 1,
        .momentum_keep = (float)hyper->beta1,
        .momentum_gain = (float)(1 - hyper->beta1),
        .squares_keep = hyper->adagrad ? 1 : (float)hyper->beta2,
        .squares_gain = hyper->adagrad ? 1 : (float)(1 - hyper->beta2),
        .root_scale = 1,
        .eps = (float)hyper->eps,
        .step_size = (float)(-hyper->lr / (1 + (double)(step - 1) * hyper->lr_decay)),
    };
    if (hyper->bias_correction) {
        scalars.root_scale = (float)(1 / sqrt(1 - pow(hyper->beta2, (double)step)));
        scalars.step_size = (float)(-hyper->lr / (1 - pow(hyper->beta1, (double)step)));
    }
    ho_fp_leave(saved);
    return scalars;
}

typedef struct {
    const ho_step_job *jobs;
    int64_t count;
} job_list;

static void step_block(const ho_block *block, const void *context) {
    const ho_step_job *job = context;
    ho_cpu()->step(&job->form, &job->scalars, block);
}

static void step_range(const ho_step_job *job, int64_t start, int64_t end) {
    if (job->dense) {
        ho_walk_dense(job->arrays, start, end, HO_STEP_WRITES, step_block, job);
        return;
    }
    ho_walk walk;
    ho_walk_plan(&walk, job->arrays, HO_SLOTS, job->form.stochastic ? HO_INDEXED : HO_ANY_ORDER);
    ho_walk_range(&walk, start, end, ~0u, HO_STEP_WRITES, step_block, job);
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
        length = jobs[i].position + ho_round_up(jobs[i].count, HO_BLOCK_GRAIN);
    }
    ho_parallel(
        &(ho_work){step_task, &list, ho_ceil_div(length, TASK), 0.5 * (double)length, NULL});
}
