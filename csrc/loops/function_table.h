/* A function of one bfloat16 argument, as a table of its 65,536 results. */
#ifndef HALFOPS_LOOPS_FUNCTION_TABLE_H
#define HALFOPS_LOOPS_FUNCTION_TABLE_H

#include "core/base.h"

enum { HO_TABLE_ENTRIES = 1 << 16 };

/* Indexed by the argument's bits. */
typedef struct {
    unsigned all_flags; /* First, because a look-up reads the two bytes before a result. */
    uint16_t results[HO_TABLE_ENTRIES];
    uint8_t flags[HO_TABLE_ENTRIES]; /* HO_FP_* */
    unsigned special_flags; /* those of zeros, infinities and NaNs, of which data is often full */
    int polynomial;         /* one that gives the same results and no flags on its domain, or -1 */
    bool polynomial_wins;   /* on this processor, given 16 lanes */
} ho_function_table;

/* Each rounds the function's float64 values once, and returns memory for free(), or NULL if there
 * is none. An infinity from a finite argument counts as a pole, unless a neighbour has one too. */
ho_function_table *ho_table_from_formula(double (*formula)(double));
ho_function_table *ho_table_from_values(const double *values);

/* Roughly what an element takes. */
float ho_table_nanoseconds(const ho_function_table *table);

/* The name of the polynomial that stands in for the table, or NULL. */
const char *ho_table_polynomial(const ho_function_table *table);

/* The kernel of an ho_loop, for aligned operands. The context is the table. */
unsigned ho_table_kernel(char *const *data, int64_t count, const void *context);

/* Rounds to bfloat16, and adds the flag for overflow or underflow to *flags. */
uint16_t ho_bf16_from_f64_flagged(double value, unsigned *flags);

#endif
