/* vu_load_part and vu_store_part, for a vocabulary that cannot mask 16-bit elements. */
#ifndef HALFOPS_SIMD_PARTS_H
#define HALFOPS_SIMD_PARTS_H

#include "core/base.h"

/* Copies of constant sizes need no call. */
HO_INLINE void copy_part(char *to, const char *from, size_t bytes) {
    HO_UNROLL
    for (size_t piece = sizeof(vu); piece >= 2; piece /= 2) {
        if (bytes & piece) {
            memcpy(to, from, piece);
            to += piece;
            from += piece;
        }
    }
}

HO_INLINE vu vu_load_part(const void *from, int64_t bytes) {
    char padded[2 * sizeof(vu)] = {0};
    copy_part(padded, from, (size_t)bytes);
    return vu_load(padded);
}

HO_INLINE void vu_store_part(void *to, vu a, int64_t bytes) {
    char whole[2 * sizeof(vu)] = {0};
    vu_store(whole, a);
    copy_part(to, whole, (size_t)bytes);
}

#endif
