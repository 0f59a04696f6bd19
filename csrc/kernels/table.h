/* What a CPU target exports: one function pointer for each kernel. kernels/all.h fills it. */
#ifndef HALFOPS_KERNELS_TABLE_H
#define HALFOPS_KERNELS_TABLE_H

#include "core/classes.h"
#include "core/formats.h"
#include "kernels/block.h"
#include "kernels/ufunc/pair_list.h"

/* Contiguous arrays of any alignment. An output may be the same memory as an input. */
typedef void (*ho_binary_kernel)(const void *a, const void *b, void *out, int64_t count);

/* Returns HO_FP_* flags. */
typedef unsigned (*ho_astype_kernel)(const void *in, void *out, int64_t count);

/* In a product, a float32 sum takes at most this many terms, and then goes into a float64 one. */
enum { HO_DEPTH_BLOCK = 4096 };

typedef struct {
    const char *name;

    /* bfloat16 from and to HO_F16, HO_F32 and HO_F64. */
    ho_astype_kernel astype_from[HO_F64 + 1], astype_to[HO_F64 + 1];

    /* Copies of `count` elements of `size` bytes, to and from contiguous memory. No overlap. */
    void (*gather)(void *to, const void *from, int64_t stride, int64_t count, int size);
    void (*scatter)(void *to, int64_t stride, const void *from, int64_t count, int size);
    /* A copy that does not fetch the whole lines of `to` into the cache, and is complete only after
     * the thread's `last` one. NULL if the target has none. */
    void (*stream)(void *to, const void *from, int64_t bytes, bool last);

    void (*classify[HO_INPUT_FORMATS])(const void *x, void *bools, int64_t count, ho_class which);
    ho_binary_kernel logaddexp[HO_INPUT_FORMATS];
    ho_binary_kernel logaddexp2[HO_INPUT_FORMATS];
    void (*rounded_cast)(const ho_cast *cast, const ho_block *block);
    void (*step)(const ho_step_form *form, const ho_step_scalars *scalars, const ho_block *block);
    ho_fold_kernel fold[HO_FOLDS][HO_INPUT_FORMATS];
    void (*softmax[2][HO_INPUT_FORMATS])(const ho_strips *strips); /* and log_softmax */

    /* The bfloat16 ufuncs. */
    ho_pair_kernel pairs[HO_PAIR_COUNT];
    ho_pair_kernel finish_logaddexp;
    /* y[i] = results[x[i]], for 16-bit results with two readable bytes before them. */
    void (*look_up)(const char *results, const uint16_t *x, uint16_t *y, int64_t count);
    /* Whether a bfloat16 y[i] is not finite, or has a magnitude whose bits are at most `tiny`.
     * Unless x is NULL, it counts only where x[i] is finite and not zero. */
    bool (*any_extreme)(const uint16_t *y, const uint16_t *x, int64_t count, int tiny);
    /* On aligned bfloat16 rows of `length`, `stride` bytes apart. The first adds each row's product
     * with the vector to its total; the second adds each row, times its weight, to the sums. */
    void (*dot_rows)(const char *matrix, int64_t stride, int64_t rows, const char *vector,
                     int64_t length, double *totals);
    void (*add_rows)(const char *matrix, int64_t stride, int64_t rows, const char *weights,
                     int64_t length, float *sums);
    /* Adds x to the totals and rounds them. A total that did not round to what was there restarts
     * from that. Returns where it stopped: at a partial vector, or one that is not finite. */
    int64_t (*add_to_totals)(float *totals, char *rounded, const char *x, int64_t count);
} ho_kernels;

#endif
