#include "cpu/walk.h"

#include "cpu/blocks.h"

/* The most elements in a block that goes through buffers, or carries indices. */
enum { BUFFERED = 1024 };
/* Blocks end where runs of at least this length do, so that contiguous runs are used in place. */
enum { LONG_RUN = 256 };

typedef struct {
    const ho_walk *walk;
    const ho_visitor *visitor;
    int operands;
} visit;

HO_INLINE unsigned visit_block(char *const *data, int64_t start, int64_t count,
                               const void *context) {
    const visit *self = context;
    uint32_t indices[BUFFERED];
    ho_block block = {.count = count, .first_index = (uint32_t)start};
    for (int k = 0; k < self->operands; k++) {
        block.data[k] = data[k];
    }
    if (self->walk->permuted) {
        ho_walk_indices(self->walk, start, count, indices);
        block.indices = indices;
    }
    self->visitor->visit(&block, self->visitor->context);
    return 0;
}

void ho_walk_range(const ho_walk *walk, int64_t start, int64_t end, const ho_visitor *visitor) {
    const int inner = walk->dims.ndim - 1;
    const int64_t length = walk->dims.shape[inner];
    char *data[HO_MAX_OPERANDS] = {0};
    intptr_t strides[HO_MAX_OPERANDS] = {0};
    int sizes[HO_MAX_OPERANDS] = {0}, operands = 0;
    unsigned swapped = 0, spaced = 0;
    for (; walk->present >> operands; operands++) {
        const ho_array *array = &walk->arrays[operands];
        if (walk->present >> operands & 1) {
            sizes[operands] = ho_format_size(array->format);
            strides[operands] = array->strides[inner];
            swapped |= (unsigned)array->swapped << operands;
            spaced |= (unsigned)(strides[operands] != sizes[operands]) << operands;
        }
    }
    const bool by_runs = !swapped && (inner == 0 || length >= LONG_RUN);
    ho_blocks blocks = {
        .operands = operands,
        .data = data,
        .strides = strides,
        .sizes = sizes,
        .arrays = by_runs ? NULL : walk->arrays,
        .reads = visitor->reads,
        .writes = visitor->writes,
        .buffered =
            visitor->streamed | (by_runs ? spaced : swapped | (walk->present & ~walk->dense)),
        .streamed = visitor->streamed,
    };
    blocks.most = blocks.buffered || walk->permuted ? BUFFERED : INT64_MAX;
    while (start < end) {
        const int64_t stop = by_runs ? ho_min(end, start + length - start % length) : end;
        for (int k = 0; k < operands; k++) {
            data[k] = sizes[k] ? walk->arrays[k].data + ho_offset(&walk->arrays[k], start) : NULL;
        }
        blocks.origin = start;
        ho_run_blocks(&blocks, start, stop, visit_block, &(visit){walk, visitor, operands});
        start = stop;
    }
}
