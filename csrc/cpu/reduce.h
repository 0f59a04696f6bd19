/* Reductions on the CPU. */
#ifndef HALFOPS_CPU_REDUCE_H
#define HALFOPS_CPU_REDUCE_H

#include "plan/reduce.h"

ho_outcome ho_cpu_reduce(const ho_reduce_plan *plan, bool (*interrupted)(void));

#endif
