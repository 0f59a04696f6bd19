/* Copies between strided and contiguous elements. The compiler vectorises the cases in which it is
 * shown a constant stride. */
#ifndef HALFOPS_KERNELS_GATHER_H
#define HALFOPS_KERNELS_GATHER_H

#include "core/base.h"

HO_INLINE void copy_elements(char *restrict to, int64_t to_stride, const char *restrict from,
                             int64_t from_stride, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++) {
        memcpy(to + i * to_stride, from + i * from_stride, (size_t)size);
    }
}

HO_INLINE void gather_sized(char *to, const char *from, int64_t stride, int64_t count,
                            int64_t size) {
    if (stride == 0) {
        copy_elements(to, size, from, 0, count, size);
    } else if (stride == -size) {
        copy_elements(to, size, from, -size, count, size);
    } else if (stride == 2 * size) {
        copy_elements(to, size, from, 2 * size, count, size);
    } else if (stride == 3 * size) {
        copy_elements(to, size, from, 3 * size, count, size);
    } else if (stride == 4 * size) {
        copy_elements(to, size, from, 4 * size, count, size);
    } else {
        copy_elements(to, size, from, stride, count, size);
    }
}

static void gather(void *to, const void *from, int64_t stride, int64_t count, int size) {
    if (stride == size) {
        memcpy(to, from, (size_t)(count * size));
        return;
    }
    switch (size) {
    case 1: copy_elements(to, 1, from, stride, count, 1); break;
    case 2: gather_sized(to, from, stride, count, 2); break;
    case 4: gather_sized(to, from, stride, count, 4); break;
    case 8: copy_elements(to, 8, from, stride, count, 8); break;
    default: copy_elements(to, size, from, stride, count, size);
    }
}

static void scatter(void *to, int64_t stride, const void *from, int64_t count, int size) {
    if (stride == size) {
        memcpy(to, from, (size_t)(count * size));
        return;
    }
    switch (size) {
    case 1: copy_elements(to, stride, from, 1, count, 1); break;
    case 2: copy_elements(to, stride, from, 2, count, 2); break;
    case 4: copy_elements(to, stride, from, 4, count, 4); break;
    case 8: copy_elements(to, stride, from, 8, count, 8); break;
    default: copy_elements(to, stride, from, size, count, size);
    }
}

HO_INLINE void transpose_square(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                                int size) {
    vu square[HO_LANES];
    HO_UNROLL
    for (int i = 0; i < HO_LANES; i++) {
        square[i] =
            size == 2 ? vu_load_high(from + i * from_stride) : vu_load(from + i * from_stride);
    }
    vu_transpose(square);
    HO_UNROLL
    for (int j = 0; j < HO_LANES; j++) {
        if (size == 2) {
            vu_store_high(to + j * to_stride, square[j]);
        } else {
            vu_store(to + j * to_stride, square[j]);
        }
    }
}

/* The longer side is gone along once. No hardware prefetcher follows its many lines. */
static void transpose(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                      int64_t lines, int64_t count, int size) {
    const bool tall = lines > count;
    const int64_t longer = tall ? lines : count, shorter = tall ? count : lines;
    const char *far = tall ? from : to;
    const int64_t far_stride = tall ? from_stride : to_stride;
    for (int64_t outer = 0; outer < longer; outer += HO_LANES) {
        for (int64_t ahead = outer + 32; ahead < ho_min(outer + 32 + HO_LANES, longer); ahead++) {
            HO_PREFETCH(far, ahead * far_stride + shorter * size / 2);
            HO_PREFETCH(far, ahead * far_stride + shorter * size - 1);
        }
        for (int64_t inner = 0; inner < shorter; inner += HO_LANES) {
            /* The last squares overlap their neighbours. */
            const int64_t a = ho_min(outer, longer - HO_LANES),
                          b = ho_min(inner, shorter - HO_LANES);
            const int64_t i = tall ? a : b, j = tall ? b : a;
            char *corner = to + j * to_stride + i * size;
            if (size == 2) {
                transpose_square(corner, to_stride, from + i * from_stride + j * 2, from_stride, 2);
            } else {
                transpose_square(corner, to_stride, from + i * from_stride + j * 4, from_stride, 4);
            }
        }
    }
}

#if defined(HO_STREAMING_STORES)
static void stream(void *to, const void *from, int64_t bytes, bool last) {
    int64_t i = ho_min(bytes, ho_bytes_to_line(to));
    if (i > 0) {
        memcpy(to, from, (size_t)i);
    }
    for (; i + HO_LINE_BYTES <= bytes; i += HO_LINE_BYTES) {
        HO_UNROLL
        for (size_t k = 0; k < HO_LINE_BYTES; k += sizeof(vu)) {
            vu_store_streaming((char *)to + i + k, vu_load((const char *)from + i + k));
        }
    }
    if (i < bytes) {
        memcpy((char *)to + i, (const char *)from + i, (size_t)(bytes - i));
    }
    if (last) {
        ho_end_streaming();
    }
}
#endif

#endif
