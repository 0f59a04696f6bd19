/* Optimizer steps over a list of parameters: the rules by name, and a job for each parameter. */
#ifndef HALFOPS_PLAN_STEP_H
#define HALFOPS_PLAN_STEP_H

#include "core/step.h"
#include "plan/array.h"

typedef struct {
    const char *name;
    ho_step_rule rule;
    int options; /* how many it takes */
    ho_state_slot slots[HO_STATE_SLOTS];
} ho_rule_row;

/* NULL if there is none of that name. */
const ho_rule_row *ho_find_rule(const char *name);

/* All but the random key. `step` counts from 1. */
ho_step_scalars ho_make_step_scalars(ho_step_rule rule, const double *options, double grad_scale,
                                     int64_t step);

/* One parameter, which is not empty. */
typedef struct {
    ho_array arrays[HO_SLOTS];
    ho_step_form form;
    ho_step_scalars scalars;
    ho_block_job blocks;
    int64_t count;
    uint32_t first_index; /* on the GPU, of a piece within its parameter */
    bool dense;           /* Every array is contiguous in C order, and in native byte order. */
    int64_t position;     /* scratch for the CPU */
} ho_step_job;

/* Fills in the form and the count, from the arrays, as for a plain state. */
void ho_plan_step(ho_step_job *job, ho_step_rule rule, bool stochastic);

#endif
