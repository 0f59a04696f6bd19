/* The loop that hands a kernel contiguous blocks of its operands: where they lie if it can, and
 * otherwise through buffers on the stack. */
#ifndef HALFOPS_CPU_BLOCKS_H
#define HALFOPS_CPU_BLOCKS_H

#include "cpu/streaming.h"
#include "plan/copy.h"

/* The buffers of all operands together stay in the first-level cache. */
enum { HO_BUFFER_BYTES = 4096 };

/* Element i of operand k is (i - origin) * strides[k] bytes past data[k]. An operand that is absent
 * has a size of 0. */
typedef struct {
    int operands;
    char *const *data;
    const intptr_t *strides;
    const int *sizes;
    int64_t origin;
    /* If set, the buffered operands are these arrays' elements in C order instead. */
    const ho_array *arrays;
    /* A bit for each operand. At most one is streamed, from its buffer past the cache. */
    unsigned reads, writes, buffered, streamed;
    int64_t most; /* elements in a block */
} ho_blocks;

HO_INLINE char *ho_blocks_at(const ho_blocks *blocks, int k, int64_t i) {
    return blocks->sizes[k] ? blocks->data[k] + (i - blocks->origin) * blocks->strides[k] : NULL;
}

HO_INLINE void ho_fill_buffers(const ho_blocks *blocks, unsigned which, int64_t start,
                               int64_t count, char buffers[][HO_BUFFER_BYTES]) {
    /* At such strides an input's elements compete for one set of the cache, and few can be on their
     * way at once. Then the inputs take short turns. */
    int conflicting = 0;
    for (int k = 0; which >> k; k++) {
        conflicting += (which >> k & 1) && blocks->strides[k] && blocks->strides[k] % 4096 == 0;
    }
    const int64_t turn = conflicting > 1 && !blocks->arrays ? 8 : count;
    for (int64_t done = 0; done < count; done += turn) {
        for (int k = 0; which >> k; k++) {
            if ((which >> k & 1) && blocks->arrays) {
                ho_gather(buffers[k], &blocks->arrays[k], start, count);
            } else if (which >> k & 1) {
                ho_cpu()->gather(buffers[k] + done * blocks->sizes[k],
                                 ho_blocks_at(blocks, k, start + done), blocks->strides[k],
                                 ho_min(turn, count - done), blocks->sizes[k]);
            }
        }
    }
}

HO_INLINE void ho_empty_buffer(const ho_blocks *blocks, int k, int64_t start, int64_t count,
                               bool last, char *buffer) {
    if (blocks->streamed >> k & 1) {
        ho_cpu()->stream(ho_blocks_at(blocks, k, start), buffer, count * blocks->sizes[k], last);
        if (last) {
            ho_count_streamed_task(&ho_streamed_writes);
        }
    } else if (blocks->arrays) {
        ho_scatter(&blocks->arrays[k], start, buffer, count);
    } else {
        ho_cpu()->scatter(ho_blocks_at(blocks, k, start), blocks->strides[k], buffer, count,
                          blocks->sizes[k]);
    }
}

/* Visits the elements from `first` to `end`, and returns the OR of the visits' flags. */
HO_INLINE unsigned ho_run_blocks(const ho_blocks *blocks, int64_t first, int64_t end,
                                 unsigned (*visit)(char *const *data, int64_t start, int64_t count,
                                                   const void *context),
                                 const void *context) {
    _Alignas(64) char buffers[HO_MAX_OPERANDS][HO_BUFFER_BYTES];
    int64_t block = ho_min(end - first, blocks->most), lead = 0;
    unsigned constants = 0;
    for (int k = 0; blocks->buffered >> k; k++) {
        const int size = blocks->sizes[k];
        const int room = blocks->streamed >> k & 1 ? HO_STREAM_BLOCK_BYTES : HO_BUFFER_BYTES;
        if (blocks->buffered >> k & 1) {
            block = block * size > room ? room / size : block;
            constants |= (unsigned)(blocks->strides[k] == 0 && !blocks->arrays) << k;
        }
        /* After a short first block, the others are whole cache lines. */
        if (blocks->streamed >> k & 1) {
            lead = ho_bytes_to_line(ho_blocks_at(blocks, k, first)) / size;
        }
    }
    const unsigned gathered = blocks->buffered & blocks->reads;
    const unsigned scattered = blocks->buffered & blocks->writes;
    unsigned flags = 0;
    for (int64_t start = first, count; start < end; start += count) {
        count = ho_min(start == first && lead ? lead : block, end - start);
        char *data[HO_MAX_OPERANDS];
        for (int k = 0; k < blocks->operands; k++) {
            data[k] = blocks->buffered >> k & 1 ? buffers[k] : ho_blocks_at(blocks, k, start);
        }
        if (start == first && (gathered & constants)) {
            ho_fill_buffers(blocks, gathered & constants, first, block, buffers);
        }
        ho_fill_buffers(blocks, gathered & ~constants, start, count, buffers);
        flags |= visit(data, start, count, context);
        for (int k = 0; scattered >> k; k++) {
            if (scattered >> k & 1) {
                ho_empty_buffer(blocks, k, start, count, start + count == end, buffers[k]);
            }
        }
    }
    return flags;
}

#endif
