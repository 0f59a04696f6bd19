/* The optimizer step on a block. */
#ifndef HALFOPS_KERNELS_STEP_H
#define HALFOPS_KERNELS_STEP_H

#include "kernels/block.h"

/* Few enough elements for the prefetchers to see all the arrays as streams. */
enum { STEP_PIECE = 256, STEP_AHEAD = 512 };

HO_INLINE void step_random(ho_random_key key, const ho_block *block, int64_t start, int64_t end,
                           vu *random) {
    vu counter = vu_random_counter(key, block_indices(block, start));
    for (int64_t i = start; i < end; i += HO_LANES) {
        *random++ = vu_random_at(
            key, block->indices ? vu_random_counter(key, block_indices(block, i)) : counter);
        counter = vu_add(counter, vu_set(HO_LANES * HO_COUNTER_STRIDE));
    }
}

/* Keeps memory busy during the parts that touch little of it. */
HO_INLINE void step_prefetch(ho_step_form form, const ho_block *block, int64_t i) {
    HO_UNROLL
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        if (HO_LANES > 1 && form.formats[slot] != HO_ABSENT) {
            HO_PREFETCH(block->data[slot], (i + STEP_AHEAD) * ho_format_size(form.formats[slot]));
        }
    }
}

/* The whole step is too long a chain of dependent operations for a CPU to overlap, so each part
 * runs over a piece, and the square root and the division are in different ones. The arguments are
 * copies, which the stores cannot alias. */
HO_INLINE void step_elements(ho_step_form form, ho_step_scalars scalars, ho_block block) {
    vu random[STEP_PIECE / HO_LANES] = {vu_set(0)};
    vf_direction directions[STEP_PIECE / HO_LANES];
    vf x[HO_SLOTS];
    for (int64_t start = 0; start < block.count; start += STEP_PIECE) {
        const int64_t end = ho_min(start + STEP_PIECE, block.count);
        if (form.stochastic) {
            step_random(scalars.key, &block, start, end, random);
        }
        for (int64_t i = start, v = 0; i < end; i += HO_LANES, v++) {
            vf_load_slots(form, ~0u, block.data, i, x);
            step_prefetch(form, &block, i);
            directions[v] = vf_step_moments(form, scalars, x, random[v]);
            vf_store_slots(form, HO_MOMENT_SLOTS, block.data, i, x);
        }
        for (int64_t i = start, v = 0; i < end; i += HO_LANES, v++) {
            vf_load_slots(form, HO_PARAM_SLOTS, block.data, i, x);
            vf_step_param(form, scalars, x, random[v], directions[v]);
            vf_store_slots(form, HO_PARAM_SLOTS, block.data, i, x);
        }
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
