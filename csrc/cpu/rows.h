/* The row functions on the CPU. */
#ifndef HALFOPS_CPU_ROWS_H
#define HALFOPS_CPU_ROWS_H

#include "plan/rows.h"

ho_outcome ho_cpu_rows(const ho_row_plan *plan, bool (*interrupted)(void));

#endif
