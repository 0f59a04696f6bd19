/* Optimizer steps on the CPU. */
#ifndef HALFOPS_CPU_STEP_H
#define HALFOPS_CPU_STEP_H

#include "plan/step.h"

void ho_cpu_steps(ho_step_job *jobs, int64_t count);

#endif
