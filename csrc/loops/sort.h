/* Sorting and searching contiguous bfloat16 values, in NumPy's order: the two zeros are equal, and
 * NaNs are equal and come last, in a descending order too. Every value keeps its bits. */
#ifndef HALFOPS_LOOPS_SORT_H
#define HALFOPS_LOOPS_SORT_H

#include "core/base.h"

/* An integer that is ordered as the value is. */
HO_INLINE uint16_t ho_order_key(uint16_t bits, bool descending) {
    const uint16_t size = bits & 0x7fff;
    const uint16_t key = (uint16_t)(bits >> 15 != descending ? 0x8000 - size : 0x8000 + size);
    return size > 0x7f80 ? 0xffff : key;
}

/* These two return false, with nothing changed, if there is no memory. */
bool ho_sort(uint16_t *values, int64_t count, bool descending, bool stable);
/* Reorders the indices, stably, by the values that they point to. */
bool ho_argsort(const uint16_t *values, intptr_t *indices, int64_t count, bool descending);

/* The first NaN, or else the first of the largest or smallest values. The count is at least 1. */
int64_t ho_find_extreme(const uint16_t *values, int64_t count, bool smallest);

#endif
