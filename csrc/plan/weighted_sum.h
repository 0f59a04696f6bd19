/* A weighted sum of arrays, accumulated in double and rounded once. */
#ifndef HALFOPS_PLAN_WEIGHTED_SUM_H
#define HALFOPS_PLAN_WEIGHTED_SUM_H

#include "plan/array.h"

typedef struct {
    ho_array array;
    double weight;
} ho_term;

/* The terms broadcast to `out`, which is not empty and may be the very memory of one. */
typedef struct {
    ho_array out;
    const ho_term *terms;
    int64_t count;
} ho_weighted_sum;

/* The elements of `array` broadcast to the output, in C order, in as few dimensions as possible. */
ho_array ho_flatten_term(const ho_weighted_sum *sum, const ho_array *array, ho_dims *dims);

#endif
