/* From the float32 folds of a panel to partial results in double. */
#ifndef HALFOPS_CPU_SUMMARIZE_H
#define HALFOPS_CPU_SUMMARIZE_H

#include "kernels/block.h"
#include "plan/partials.h"

/* A float32 sum takes at most this many terms in a row, so with the halving of a row's parts its
 * error stays under 140 * 2^-24 = 8.4e-6 of the sum of magnitudes. */
enum { HO_MAX_TERMS = 128, HO_MAX_ROW = HO_MAX_TERMS * HO_ROW_PARTS };

/* Merges the panel into one partial for each of its values, or overwrites them if `fresh`.
 * `first_index` is the index of each value's first element in the panel. */
void ho_summarize(ho_reduction how, const ho_panel *panel, int64_t first_index, bool fresh,
                  ho_partials *partials);

#endif
