/* What the launchers share: axes, alignment, and how threads share rows. */
#ifndef HALFOPS_GPU_GEOMETRY_H
#define HALFOPS_GPU_GEOMETRY_H

#include "core/launch.h"
#include "gpu/device.h"
#include "plan/walk.h"

/* Writes an HO_AXIS for each of the dimensions. It has `sets` strides, which are 0 for the sets
 * whose bits are not in `present`, and with `indexed` that of the index after them. */
void ho_write_axes(void *axes, const ho_dims *dims, int sets, unsigned present, bool indexed);

/* Whether the innermost axis of `along` is contiguous, and each of its runs, from each element of
 * `other`, is whole aligned units. */
bool ho_has_aligned_runs(const ho_array *along, const ho_array *other, int64_t unit_bytes);

/* Whether these operands can be read as packs. */
bool ho_has_packs(const ho_walk *walk, unsigned operands);

/* Batches that a thread should get before a merge across threads, or a second launch, pays. */
enum { HO_BATCHES = 4 };

/* The bits of the least power of two that is at least `count`, up to a block's threads. */
int ho_team_bits(int64_t count);

/* `lanes` threads could each work alone on `batches` batches. Returns the bits of the number that
 * should share each such job. */
int ho_choose_team(bool by_columns, int64_t lanes, int64_t batches, ho_gpu_kernel kernel);

#endif
