/* The elements of a walk, as blocks for a kernel. */
#ifndef HALFOPS_CPU_WALK_H
#define HALFOPS_CPU_WALK_H

#include "kernels/block.h"
#include "plan/walk.h"

/* `reads`, `writes` and `streamed` have a bit for each operand. At most one is streamed: it is
 * dense, and is written past the cache. */
typedef struct {
    void (*visit)(const ho_block *block, const void *context);
    const void *context;
    unsigned reads, writes, streamed;
} ho_visitor;

void ho_walk_range(const ho_walk *walk, int64_t start, int64_t end, const ho_visitor *visitor);

#endif
