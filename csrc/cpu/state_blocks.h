/* Steps and conversions of an 8-bit optimizer state on the CPU. */
#ifndef HALFOPS_CPU_STATE_BLOCKS_H
#define HALFOPS_CPU_STATE_BLOCKS_H

#include "plan/step.h"

/* Both ends are between blocks. */
void ho_cpu_state_blocks(const ho_step_job *job, int64_t start, int64_t end);

#endif
