/* Sorting and searching contiguous bytes, in the order of a table of 256 ranks. */
#ifndef HALFOPS_LOOPS_SORT_BYTES_H
#define HALFOPS_LOOPS_SORT_BYTES_H

#include "core/base.h"

/* These two are stable. They return false, with nothing changed, if there is no memory. */
bool ho_sort_bytes(uint8_t *codes, int64_t count, const uint8_t *ranks);
/* Reorders the indices by the codes that they point to. */
bool ho_argsort_bytes(const uint8_t *codes, intptr_t *indices, int64_t count, const uint8_t *ranks);

/* The first of the codes with the highest rank. The count is at least 1. */
int64_t ho_find_last_rank(const uint8_t *codes, int64_t count, const uint8_t *ranks);

#endif
