/* The lane vocabulary has no float64, so these are the compiler's own vectors, two to a vf. */
#ifndef HALFOPS_KERNELS_DOUBLES_H
#define HALFOPS_KERNELS_DOUBLES_H

#include "core/base.h"

enum { SUM_LANES = (HO_LANES + 1) / 2, SUM_HALVES = HO_LANES / SUM_LANES };
typedef double sum_doubles __attribute__((vector_size(8 * SUM_LANES)));

/* GCC converts well only between a whole vf and both halves. */
typedef float sum_floats __attribute__((vector_size(4 * HO_LANES)));
typedef double sum_both __attribute__((vector_size(8 * HO_LANES)));
typedef union {
    vf lanes;
    sum_floats floats;
} sum_narrow;
typedef union {
    sum_both both;
    sum_doubles halves[SUM_HALVES];
} sum_wide;

#endif
