/* The choice of a CPU target. */
#ifndef HALFOPS_RUNTIME_DISPATCH_H
#define HALFOPS_RUNTIME_DISPATCH_H

#include "kernels/table.h"

/* The kernels in use: at first, the fastest that this processor runs. */
const ho_kernels *ho_cpu(void);

/* The targets that this processor runs, slowest first; NULL past the last. */
const ho_kernels *ho_cpu_target(int index);

/* False if this processor runs no target of that name. */
bool ho_cpu_select(const char *name);

#endif
