/* Optimizer steps over a list of parameters: their scalars, and their run on the CPU. */
#ifndef HALFOPS_CPU_STEP_H
#define HALFOPS_CPU_STEP_H

#include "plan/array.h"

typedef struct {
    bool adagrad;
    double lr, beta1, beta2, eps, weight_decay, grad_scale, lr_decay;
    bool decoupled_weight_decay, bias_correction, maximize;
} ho_hyperparameters;

/* All but the random key. `step` counts from 1. */
ho_step_scalars ho_make_step_scalars(const ho_hyperparameters *hyper, int64_t step);

/* One parameter, which is not empty. */
typedef struct {
    ho_array arrays[HO_SLOTS];
    ho_step_form form;
    ho_step_scalars scalars;
    int64_t count;
    uint32_t first_index; /* on the GPU, of a piece within its parameter */
    bool dense;           /* Every array is contiguous in C order, and in native byte order. */
    int64_t position;     /* scratch for ho_cpu_steps */
} ho_step_job;

void ho_cpu_steps(ho_step_job *jobs, int64_t count);

#endif
