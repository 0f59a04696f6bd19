/* Weighted sums on the CPU. */
#ifndef HALFOPS_CPU_WEIGHTED_SUM_H
#define HALFOPS_CPU_WEIGHTED_SUM_H

#include "plan/weighted_sum.h"

/* False if `interrupted`, which may be NULL, stopped it. */
bool ho_cpu_weighted_sum(ho_weighted_sum *sum, bool (*interrupted)(void));

#endif
