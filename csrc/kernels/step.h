/* The optimizer step on a block. */
#ifndef HALFOPS_KERNELS_STEP_H
#define HALFOPS_KERNELS_STEP_H

#include "kernels/block.h"

/* The arguments are copies, which the stores cannot alias. */
HO_INLINE void step_elements(ho_step_form form, ho_step_scalars scalars, ho_block block) {
    for (int64_t i = 0; i < block.count; i += HO_LANES) {
        vf_step_at(form, scalars, block.data, i, block_indices(&block, i));
    }
}

static void step_block(const ho_step_form *form, const ho_step_scalars *scalars,
                       const ho_block *block) {
#define STEP_IF_COMMON(name, ...)                                                                  \
    if (ho_same_step_form(*form, ho_common_step(__VA_ARGS__))) {                                   \
        step_elements(ho_common_step(__VA_ARGS__), *scalars, *block);                              \
        return;                                                                                    \
    }
    HO_COMMON_STEPS(STEP_IF_COMMON)
    step_elements(*form, *scalars, *block);
}

#endif
