/* Every elementwise NumPy ufunc that has a bfloat16 loop. */
#ifndef HALFOPS_OPS_UFUNC_LIST_H
#define HALFOPS_OPS_UFUNC_LIST_H

#include "core/base.h"

typedef struct {
    const char *name;
    /* Like "yi->y": y is bfloat16, ? bool, i int32 and q int64. */
    const char *types;
    float nanoseconds;
    /* The kernel of an ho_loop, for aligned operands. Its context is this row. */
    unsigned (*kernel)(char *const *data, int64_t count, const void *row);
    /* Tells apart the rows that share a kernel. */
    int variant;
    /* In place of a kernel: the function to make a table of. */
    double (*formula)(double);
} ho_ufunc_row;

/* Ends with a row that has no name. */
extern const ho_ufunc_row ho_ufunc_rows[];

#endif
