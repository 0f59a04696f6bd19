/* halfops.cast on a block: operand 0 is the output and operand 1 the input. */
#ifndef HALFOPS_KERNELS_ROUNDED_CAST_H
#define HALFOPS_KERNELS_ROUNDED_CAST_H

#include "kernels/block.h"

HO_INLINE vf cast_load(ho_cast cast, const char *from, vu index) {
    if (cast.from != HO_F64) {
        return vf_load_as(cast.from, from);
    }
    double wide[HO_LANES];
    uint32_t indices[HO_LANES];
    float narrow[HO_LANES];
    memcpy(wide, from, sizeof wide);
    vu_store(indices, index);
    for (int lane = 0; lane < HO_LANES; lane++) {
        narrow[lane] = ho_narrow_f64(cast, wide[lane], indices[lane]);
    }
    return vf_load(narrow);
}

HO_INLINE void cast_store(ho_cast cast, char *to, vf x) {
    if (cast.to != HO_F64) {
        vf_store_rounded(cast.to, to, x);
        return;
    }
    float narrow[HO_LANES];
    vf_store(narrow, x);
    for (int lane = 0; lane < HO_LANES; lane++) {
        ho_store_f64_as(HO_F64, to + lane * sizeof(double), narrow[lane]);
    }
}

HO_INLINE void cast_elements(ho_cast cast, ho_block block) {
    for (int64_t i = 0; i < block.count; i += HO_LANES) {
        ho_stream_ahead(block.data[1] + i * ho_format_size(cast.from), 1);
        const vu index = block_indices(&block, i);
        const vf x = cast_load(cast, block.data[1] + i * ho_format_size(cast.from), index);
        cast_store(cast, block.data[0] + i * ho_format_size(cast.to), vf_cast(cast, x, index));
    }
}

/* Runs the cast with its options as constants, if they are these. */
HO_INLINE bool cast_if_common(const ho_cast *cast, ho_format from, ho_format to,
                              ho_rounding rounding, const ho_block *block) {
    if (cast->from != from || cast->to != to || cast->rounding != rounding || cast->flush) {
        return false;
    }
    cast_elements((ho_cast){from, to, rounding, false, cast->key}, *block);
    return true;
}

static void cast_block(const ho_cast *cast, const ho_block *block) {
    if (cast->from == HO_F64 && cast->to == HO_F64) {
        for (int64_t i = 0; i < block->count; i++) {
            double x;
            memcpy(&x, block->data[1] + i * sizeof x, sizeof x);
            ho_store_f64_as(HO_F64, block->data[0] + i * sizeof x, ho_flush_f64(*cast, x));
        }
    } else if (!cast_if_common(cast, HO_F32, HO_BF16, HO_NEAREST, block) &&
               !cast_if_common(cast, HO_F32, HO_BF16, HO_STOCHASTIC, block) &&
               !cast_if_common(cast, HO_F32, HO_F16, HO_NEAREST, block) &&
               !cast_if_common(cast, HO_F16, HO_BF16, HO_NEAREST, block) &&
               !cast_if_common(cast, HO_BF16, HO_F16, HO_NEAREST, block) &&
               !cast_if_common(cast, HO_BF16, HO_F32, HO_NEAREST, block) &&
               !cast_if_common(cast, HO_F16, HO_F32, HO_NEAREST, block)) {
        cast_elements(*cast, *block);
    }
}

#endif
