#include "plan/step.h"

#include "runtime/platform.h"

#define RULE_ROW(NAME, name, ...)                                                                  \
    {#name, HO_##NAME, sizeof(ho_##name##_options) / sizeof(double), {__VA_ARGS__}},
static const ho_rule_row rules[] = {HO_STEP_RULES(RULE_ROW)};

const ho_rule_row *ho_find_rule(const char *name) {
    for (size_t i = 0; i < HO_COUNT_OF(rules); i++) {
        if (strcmp(rules[i].name, name) == 0) {
            return &rules[i];
        }
    }
    return NULL;
}

#define RULE_SCALARS(NAME, name, ...)                                                              \
    case HO_##NAME: {                                                                              \
        ho_##name##_options own;                                                                   \
        _Static_assert(sizeof own <= HO_MAX_RULE_OPTIONS * sizeof(double), "too many options");    \
        memcpy(&own, options, sizeof own);                                                         \
        ho_##name##_scalars(own, (double)step, &scalars);                                          \
        break;                                                                                     \
    }

ho_step_scalars ho_make_step_scalars(ho_step_rule rule, const double *options, double grad_scale,
                                     int64_t step) {
    const ho_fp_state saved = ho_fp_enter();
    ho_step_scalars scalars = {.grad_scale = (float)grad_scale};
    switch (rule) { HO_STEP_RULES(RULE_SCALARS) }
    ho_fp_leave(saved);
    return scalars;
}

void ho_plan_step(ho_step_job *job, ho_step_rule rule, bool stochastic) {
    const bool exact_param = job->arrays[HO_REMAINDER].format != HO_ABSENT;
    const unsigned rounded = HO_RULE_WRITES | (unsigned)!exact_param << HO_PARAM;
    bool rounds = false;
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        job->form.formats[slot] = job->arrays[slot].format;
        rounds |= (rounded >> slot & 1) && ho_format_size(job->arrays[slot].format) == 2;
    }
    job->form.rule = rule;
    job->form.stochastic = stochastic && rounds;
    job->count = ho_count(job->arrays[HO_PARAM].ndim, job->arrays[HO_PARAM].shape);
    job->first_index = 0;
    job->blocks = (ho_block_job){.work = HO_TAKE_STEP};
}
