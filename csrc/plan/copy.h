/* Copies between strided arrays and buffers, which are in native byte order. */
#ifndef HALFOPS_PLAN_COPY_H
#define HALFOPS_PLAN_COPY_H

#include "plan/array.h"

/* Copy `count` elements, from index `start` in C order, to or from contiguous memory. The array has
 * at least one dimension. Scattering may change the buffer. */
void ho_gather(void *buffer, const ho_array *array, int64_t start, int64_t count);
void ho_scatter(const ho_array *array, int64_t start, void *buffer, int64_t count);

#endif
