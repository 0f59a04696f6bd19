/* Counter-based random bits for stochastic rounding: a hash of a key and an element's index in C
 * order, so they depend on no thread, lane, device or memory layout. The index is taken modulo
 * 2^32. Not for statistics or cryptography. */
#ifndef HALFOPS_CORE_RANDOM_H
#define HALFOPS_CORE_RANDOM_H

#include "core/base.h"

/* 2^64 over the golden ratio. Adding it steps from one stream to the next. */
#define HO_STREAM_STRIDE 0x9e3779b97f4a7c15u

typedef struct {
    uint32_t first, second;
} ho_random_key;

/* A bijection, with the constants of SplitMix64. */
HO_INLINE uint64_t ho_mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

HO_INLINE ho_random_key ho_make_random_key(uint64_t stream, uint64_t step) {
    const uint64_t mixed = ho_mix64(ho_mix64(stream + HO_STREAM_STRIDE) + step * HO_STREAM_STRIDE);
    const ho_random_key key = {(uint32_t)mixed, (uint32_t)(mixed >> 32)};
    return key;
}

#if defined(HO_LANES)
/* The counters of consecutive indices are this far apart, so a loop can add instead of multiply. */
#define HO_COUNTER_STRIDE 0x9e3779b1u
HO_INLINE vu vu_random_counter(ho_random_key key, vu index) {
    return vu_add(vu_mul(index, vu_set(HO_COUNTER_STRIDE)), vu_set(key.first));
}

/* 32 bits for each counter. The multipliers are those of MurmurHash3's last stage. */
HO_INLINE vu vu_random_at(ho_random_key key, vu x) {
    x = vu_add(vu_mul(vu_xor(x, vu_shr(x, 16)), vu_set(0x85ebca6b)), vu_set(key.second));
    x = vu_mul(vu_xor(x, vu_shr(x, 13)), vu_set(0xc2b2ae35));
    return vu_xor(x, vu_shr(x, 16));
}

HO_INLINE vu vu_random(ho_random_key key, vu index) {
    return vu_random_at(key, vu_random_counter(key, index));
}

/* Three 16-bit draws from one word. Any two of them are independent. */
HO_INLINE vu vu_first_draw(vu word) { return vu_shr(word, 16); }
HO_INLINE vu vu_second_draw(vu word) { return vu_and(word, vu_set(0xffff)); }
HO_INLINE vu vu_third_draw(vu word) { return vu_shr(vu_mul(word, vu_set(0x9e3779b1)), 16); }
#endif

#endif
