/* What the kernels of block scaling are handed. */
#ifndef HALFOPS_KERNELS_QUANTIZE_BLOCKS_H
#define HALFOPS_KERNELS_QUANTIZE_BLOCKS_H

#include "core/quantize.h"

/* Contiguous elements of a row, in blocks of `span`. It starts where one does, or lies in one. */
typedef struct {
    char *values;
    ho_format format; /* of the values: bfloat16 or float32 */
    char *codes;
    int64_t count, span;
    uint32_t first_index;
    int64_t ahead; /* how many bytes on are the values to fetch for later */
} ho_scaled_run;

/* The arrays with an entry for each block are initialised up to a multiple of this many. */
enum { HO_SCALE_GROUP = 16 };

typedef struct {
    /* Raises each block's maximum to that of its elements in the run. */
    void (*measure)(const ho_scaled_run *run, uint32_t *maxima);
    /* Returns whether every block is finite. */
    bool (*choose)(const ho_scaling *how, float global, const uint32_t *maxima, int64_t blocks,
                   char *scales, float *operands);
    void (*encode)(const ho_scaling *how, const ho_scaled_run *run, const float *operands,
                   bool finite);
    /* It first multiplies the scales by `global`, in place. */
    void (*decode)(ho_format element, const ho_scaled_run *run, float *scales, float global);
} ho_quantize_kernels;

#endif
