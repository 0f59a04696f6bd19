/* Every elementwise NumPy ufunc that has a bfloat16 loop. */
#ifndef HALFOPS_LOOPS_UFUNC_LIST_H
#define HALFOPS_LOOPS_UFUNC_LIST_H

#include "core/base.h"

typedef struct {
    const char *name;
    /* Like "yi->y": y is bfloat16, ? bool, i int32 and q int64. */
    const char *types;
    float nanoseconds;
    /* The kernel of an ho_loop, for aligned operands. Its context is this row, or the table. */
    unsigned (*kernel)(char *const *data, int64_t count, const void *row);
    bool integer_only;
    /* Tells apart the rows that share a kernel. */
    int variant;
    /* The function to make a table of, if the kernel needs one. */
    double (*formula)(double);
} ho_ufunc_row;

extern const ho_ufunc_row ho_ufunc_rows[];
extern const size_t ho_ufunc_row_count;

#endif
