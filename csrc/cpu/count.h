/* Counting elements by their bits, for sorting and for order statistics. */
#ifndef HALFOPS_CPU_COUNT_H
#define HALFOPS_CPU_COUNT_H

#include "plan/array.h"

/* An element's code is its bits, or the upper 16 if it has more. */
HO_INLINE int64_t ho_code_count(int size) { return size == 1 ? 1 << 8 : 1 << 16; }

/* Adds one to counts[code] for each of `count` contiguous elements of 1, 2 or 4 bytes. */
void ho_count_codes(uint32_t *counts, const void *elements, int64_t count, int size);

/* A count of a whole array, which is not empty.
 *
 * Without `limits`, totals[code] is the number of elements with that code. With them the array is
 * float32, and totals[i] is the number whose key reaches exactly i of the `length` - 1 ascending
 * limits. A key is the bits as an int32, with all but the sign inverted in a negative one. */
typedef struct {
    ho_array x;
    const int64_t *limits;
    int64_t *totals;
    int64_t length;
} ho_tally;

ho_outcome ho_cpu_count(const ho_tally *tally, bool (*interrupted)(void));

#endif
