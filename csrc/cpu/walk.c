#include "cpu/walk.h"

#include "runtime/dispatch.h"

/* Elements in a block that goes through buffers. */
enum { BUFFERED = 1024 };
/* Blocks end where runs of at least this length do, so that contiguous runs are used in place. */
enum { LONG_RUN = 256 };

void ho_walk_plan(ho_walk *walk, const ho_array *arrays, int operands, ho_walk_order order) {
    const bool indexed = order == HO_INDEXED;
    ho_dims *dims = &walk->dims;
    dims->ndim = arrays[0].ndim;
    for (int d = 0; d < dims->ndim; d++) {
        dims->shape[d] = arrays[0].shape[d];
    }
    walk->count = ho_count(dims->ndim, dims->shape);
    walk->present = walk->dense = 0;
    walk->streamed = false;
    for (int k = 0; k < operands; k++) {
        if (arrays[k].format != HO_ABSENT) {
            walk->present |= 1u << k;
            ho_broadcast_strides(&arrays[k], dims->ndim, dims->strides[k]);
        }
    }
    int64_t *index_strides = dims->strides[HO_INDEX_STRIDES];
    ho_dense_strides(dims->ndim, dims->shape, 1, index_strides);
    ho_simplify(dims, walk->present | (unsigned)indexed << HO_INDEX_STRIDES, order != HO_C_ORDER);

    const ho_array index = {NULL, HO_BOOL, false, dims->ndim, dims->shape, index_strides};
    walk->permuted = indexed && !ho_is_dense(&index);
    for (int k = 0; k < operands; k++) {
        walk->arrays[k] = ho_view(&arrays[k], dims, k);
        if (walk->present >> k & 1) {
            walk->dense |= (unsigned)ho_is_dense(&walk->arrays[k]) << k;
        }
    }
}

void ho_walk_indices(const ho_walk *walk, int64_t start, int64_t count, uint32_t *indices) {
    const ho_array index = ho_view(&walk->arrays[0], &walk->dims, HO_INDEX_STRIDES);
    const int64_t length = index.shape[index.ndim - 1];
    const uint32_t stride = (uint32_t)index.strides[index.ndim - 1];
    for (int64_t done = 0; done < count;) {
        const int64_t run = ho_min(count - done, length - (start + done) % length);
        const uint32_t first = (uint32_t)ho_offset(&index, start + done);
        for (int64_t i = 0; i < run; i++) {
            indices[done + i] = first + (uint32_t)i * stride;
        }
        done += run;
    }
}

/* The operands that can be used where they lie, in any block or in one that is within a run. */
static unsigned usable_in_place(const ho_walk *walk, bool within_run) {
    unsigned usable = 0;
    for (int k = 0; walk->present >> k; k++) {
        const ho_array *array = &walk->arrays[k];
        if ((walk->present >> k & 1) && !array->swapped) {
            const bool unit_stride =
                array->strides[array->ndim - 1] == ho_format_size(array->format);
            usable |= (unsigned)((walk->dense >> k & 1) || (within_run && unit_stride)) << k;
        }
    }
    return usable;
}

void ho_walk_range(const ho_walk *walk, int64_t start, int64_t end, unsigned reads, unsigned writes,
                   void (*visit)(const ho_block *block, const void *context), const void *context) {
    double buffers[HO_SLOTS][BUFFERED];
    uint32_t indices[BUFFERED];
    const int64_t length = walk->dims.shape[walk->dims.ndim - 1];
    const bool by_runs = length >= LONG_RUN;
    const unsigned usable = usable_in_place(walk, by_runs) & ~(unsigned)walk->streamed;
    const int64_t most = usable == walk->present && !walk->permuted ? INT64_MAX : BUFFERED;

    while (start < end) {
        int64_t count = ho_min(ho_min(end - start, most), by_runs ? length - start % length : most);
        if (walk->streamed) {
            /* After a short block, the others are whole cache lines. */
            const int size = ho_format_size(walk->arrays[0].format);
            const int64_t lead = ho_bytes_to_line(walk->arrays[0].data + start * size) / size;
            count = lead ? ho_min(count, lead) : count;
        }
        /* A last piece under one grain is padded, in the buffers. */
        const bool padded = count < HO_BLOCK_GRAIN;
        count -= padded ? 0 : count % HO_BLOCK_GRAIN;
        const unsigned buffered = padded ? walk->present : walk->present & ~usable;
        ho_block block = {.count = padded ? HO_BLOCK_GRAIN : count, .first_index = (uint32_t)start};

        for (int k = 0; walk->present >> k; k++) {
            if (buffered >> k & 1) {
                block.data[k] = (char *)buffers[k];
                if (padded) {
                    memset(buffers[k], 0, HO_BLOCK_GRAIN * sizeof(double));
                }
                if (reads >> k & 1) {
                    ho_gather(buffers[k], &walk->arrays[k], start, count);
                }
            } else if (walk->present >> k & 1) {
                block.data[k] = walk->arrays[k].data + ho_offset(&walk->arrays[k], start);
            }
        }
        if (walk->permuted) {
            memset(indices, 0, HO_BLOCK_GRAIN * sizeof *indices);
            ho_walk_indices(walk, start, count, indices);
            block.indices = indices;
        }
        visit(&block, context);
        for (int k = 0; k < HO_SLOTS; k++) {
            if (k == 0 && walk->streamed) {
                const int size = ho_format_size(walk->arrays[0].format);
                ho_cpu()->stream(walk->arrays[0].data + start * size, buffers[0], count * size,
                                 start + count == end);
            } else if ((buffered & writes) >> k & 1) {
                ho_scatter(&walk->arrays[k], start, buffers[k], count);
            }
        }
        start += count;
    }
}

/* Where compilers can tell that a memcpy is short, they make it a string instruction, which is slow
 * to start. */
static void *(*const volatile copy_short)(void *, const void *, size_t) = memcpy;

void ho_walk_dense(const ho_array *arrays, int64_t start, int64_t end, unsigned writes,
                   void (*visit)(const ho_block *block, const void *context), const void *context) {
    const int64_t rest = (end - start) % HO_BLOCK_GRAIN;
    ho_block whole = {.count = end - start - rest, .first_index = (uint32_t)start};
    ho_block padded = {.count = HO_BLOCK_GRAIN, .first_index = (uint32_t)(end - rest)};
    static const char zeros[HO_BLOCK_GRAIN * sizeof(float)];
    _Alignas(64) char buffers[HO_SLOTS][sizeof zeros];
    for (int k = 0; k < HO_SLOTS; k++) {
        if (arrays[k].format == HO_ABSENT) {
            continue;
        }
        const int64_t size = ho_format_size(arrays[k].format);
        whole.data[k] = arrays[k].data + start * size;
        if (rest) {
            padded.data[k] = buffers[k];
            copy_short(buffers[k], zeros, sizeof zeros);
            copy_short(buffers[k], whole.data[k] + whole.count * size, (size_t)(rest * size));
        }
    }
    if (whole.count) {
        visit(&whole, context);
    }
    if (rest) {
        visit(&padded, context);
    }
    for (int k = 0; k < HO_SLOTS; k++) {
        if (padded.data[k] && (writes >> k & 1)) {
            const int64_t size = ho_format_size(arrays[k].format);
            copy_short(whole.data[k] + whole.count * size, buffers[k], (size_t)(rest * size));
        }
    }
}
