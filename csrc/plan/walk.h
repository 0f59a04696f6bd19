/* An elementwise walk over several N-dimensional arrays, in the memory order of the first. */
#ifndef HALFOPS_PLAN_WALK_H
#define HALFOPS_PLAN_WALK_H

#include "plan/array.h"

/* Points into itself: do not copy. */
typedef struct {
    ho_dims dims;
    ho_array arrays[HO_MAX_OPERANDS]; /* views with the shape of `dims` */
    unsigned present;                 /* a bit for each operand that is not HO_ABSENT */
    unsigned dense; /* a bit for each operand that is contiguous in the walk's order */
    bool permuted;  /* The index is wanted, and differs from the position in the walk. */
    int64_t count;
} ho_walk;

/* In memory order; the same, with blocks that carry each element's index in C order; in C order. */
typedef enum { HO_ANY_ORDER, HO_INDEXED, HO_C_ORDER } ho_walk_order;

/* The other arrays broadcast to the first, which is not empty. */
void ho_walk_plan(ho_walk *walk, const ho_array *arrays, int operands, ho_walk_order order);

/* The indices in C order of `count` elements from position `start`, for a permuted walk. */
void ho_walk_indices(const ho_walk *walk, int64_t start, int64_t count, uint32_t *indices);

#endif
