#include "gpu/geometry.h"

enum { BLOCK_BITS = 8 };
_Static_assert(1 << BLOCK_BITS == HO_BLOCK_THREADS, "as the kernels have it");

void ho_write_axes(void *axes, const ho_dims *dims, int sets, unsigned present, bool indexed) {
    int64_t *next = axes;
    for (int d = 0; d < dims->ndim; d++) {
        *next++ = dims->shape[d];
        for (int set = 0; set < sets; set++) {
            *next++ = present >> set & 1 ? dims->strides[set][d] : 0;
        }
        if (indexed) {
            *next++ = dims->strides[HO_INDEX_STRIDES][d];
        }
    }
}

bool ho_has_aligned_runs(const ho_array *along, const ho_array *other, int64_t unit_bytes) {
    const int inner = along->ndim - 1;
    uintptr_t bits =
        (uintptr_t)along->data | (uintptr_t)(along->shape[inner] * along->strides[inner]);
    for (int d = 0; d < inner; d++) {
        bits |= (uintptr_t)along->strides[d];
    }
    for (int d = 0; d < other->ndim; d++) {
        bits |= (uintptr_t)other->strides[d];
    }
    return along->strides[inner] == ho_format_size(along->format) &&
           bits % (uint64_t)unit_bytes == 0;
}

bool ho_has_packs(const ho_walk *walk, unsigned operands) {
    bool packs = !walk->permuted && (walk->dense & operands) == operands;
    for (int k = 0; packs && operands >> k; k++) {
        const ho_array *array = &walk->arrays[k];
        packs = !(operands >> k & 1) || (ho_format_size(array->format) <= 4 &&
                                         (uintptr_t)array->data % HO_VECTOR_BYTES == 0);
    }
    return packs;
}

int ho_team_bits(int64_t count) {
    int bits = 0;
    while (bits < BLOCK_BITS && (int64_t)1 << bits < count) {
        bits++;
    }
    return bits;
}

int ho_choose_team(bool by_columns, int64_t lanes, int64_t batches, ho_gpu_kernel kernel) {
    const int one_batch_each = ho_team_bits(batches);
    if (by_columns) {
        /* A warp reads along a row, unless the rows are too narrow for that. */
        const int most = BLOCK_BITS - ho_team_bits(ho_min(lanes, kernel.warp));
        const int least = BLOCK_BITS - ho_team_bits(lanes);
        return (int)ho_max(least, ho_min(most, ho_team_bits(batches / HO_BATCHES)));
    }
    if (lanes < kernel.capacity * HO_BLOCK_THREADS >> one_batch_each) {
        return one_batch_each;
    }
    /* Up to a warp, sharing a row is what makes the loads coalesce. */
    return (int)ho_max(ho_team_bits(ho_min(batches, kernel.warp)),
                       ho_team_bits(batches / HO_BATCHES));
}
