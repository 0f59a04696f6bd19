/* `reduce` and `accumulate` where NumPy keeps the running value in bfloat16. */
#ifndef HALFOPS_LOOPS_RUNNING_TOTALS_H
#define HALFOPS_LOOPS_RUNNING_TOTALS_H

#include "core/base.h"

typedef struct {
    const char *name;

    /* NULL for an extremum, which needs no more precision than bfloat16 has. */
    double (*step)(double total, double x);
    /* NaN if there is none. */
    float identity;
    /* Whether the result is float32 unless the caller asks for bfloat16. */
    bool widens;
    bool reorderable;
    /* Which extremum. */
    bool smallest, skips_nan;
} ho_reducer;

/* NULL if the ufunc of that name reduces like any other, rounding at each step. */
const ho_reducer *ho_find_reducer(const char *name);

/* The unrounded running values of one reduction, by the address of the output element. NumPy calls
 * a loop many times for one element, and keeps only the bfloat16 in between. Starts as zeros. */
typedef struct {
    struct ho_totals_page *pages;
    size_t capacity, used;
    uintptr_t last_number; /* of the page that was used last */
    float *last_values;
} ho_totals;

void ho_totals_clear(ho_totals *totals);

/* Set in a result, beside HO_FP_* flags, if `totals` could not grow. */
enum { HO_REDUCER_NO_MEMORY = 1 << 16 };

/* out[i] = step(out[i], x[i]), in order. The output's stride may be zero; for an extremum it must.
 * Operands are aligned, and strides are in bytes. */
unsigned ho_reducer_reduce(const ho_reducer *reducer, ho_totals *totals, char *out,
                           int64_t out_stride, const char *x, int64_t x_stride, int64_t count);

/* out[i + 1] = step(out[i], x[i]), without rounding what is carried along. */
unsigned ho_reducer_accumulate(const ho_reducer *reducer, char *out, int64_t out_stride,
                               const char *x, int64_t x_stride, int64_t count);

#endif
