/* A weighted sum of arrays, accumulated in double and rounded once. */
#ifndef HALFOPS_OPS_WEIGHTED_SUM_H
#define HALFOPS_OPS_WEIGHTED_SUM_H

#include "ops/array.h"

typedef struct {
    ho_array array; /* It has the output's shape. */
    double weight;
} ho_term;

/* `out` is not empty. It may be the very memory of a term. */
void ho_weighted_sum(const ho_array *out, const ho_term *terms, int64_t count);

#endif
