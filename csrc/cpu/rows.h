/* softmax and log_softmax along an axis: the plan that the CPU and the GPU share, and the CPU's
 * run. */
#ifndef HALFOPS_CPU_ROWS_H
#define HALFOPS_CPU_ROWS_H

#include "cpu/reduce.h"

/* Element i of row j of operand k is at ho_offset(&starts[k], j) + i * steps[k]. Points into
 * itself: do not copy. */
typedef struct {
    bool log;
    ho_array starts[HO_SOFTMAX_OPERANDS]; /* The mask's format is HO_ABSENT if there is none. */
    int64_t steps[HO_SOFTMAX_OPERANDS];
    int64_t rows, length;
    /* Neighbouring rows lie closer together than neighbouring elements of one row. */
    bool by_columns;
    ho_dims dims;
} ho_softmax_plan;

/* The input is not empty. The output has its shape, and the mask broadcasts to that. */
void ho_plan_softmax(ho_softmax_plan *plan, bool log, const ho_array arrays[HO_SOFTMAX_OPERANDS],
                     int axis);

/* Some whole rows in a buffer: as its rows, or as its columns, `pitch` elements apart. */
typedef struct {
    char *buffer;
    int64_t first, count, pitch;
    bool by_columns;
} ho_softmax_tile;

/* Loading puts -inf in masked places. Storing may change the buffer. */
void ho_load_softmax_tile(const ho_softmax_plan *plan, ho_softmax_tile tile);
void ho_store_softmax_tile(const ho_softmax_plan *plan, ho_softmax_tile tile);

ho_outcome ho_cpu_softmax(const ho_softmax_plan *plan, bool (*interrupted)(void));

#endif
