/* Included before a file that uses simd/avx512.h, this turns its intrinsics into AVX2 code. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <simde/x86/avx512.h>
#include <string.h>

/* Those that SIMDe 0.7 lacks, each as the same instruction on two halves. */
static inline __m256i low_half(__m512i a) { return _mm512_castsi512_si256(a); }
static inline __m256i high_half(__m512i a) { return _mm512_extracti64x4_epi64(a, 1); }
static inline __m512i from_halves(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

#undef _mm512_srai_epi32
#define _mm512_srai_epi32(a, count)                                                                \
    from_halves(_mm256_srai_epi32(low_half(a), count), _mm256_srai_epi32(high_half(a), count))

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a)                                                                   \
    from_halves(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(a)),                                  \
                _mm256_cvtepu16_epi32(_mm256_extracti128_si256(a, 1)))

#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(a)                                                                    \
    from_halves(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))

#undef _mm512_cvtepu8_epi16
#define _mm512_cvtepu8_epi16(a)                                                                    \
    from_halves(_mm256_cvtepu8_epi16(_mm256_castsi256_si128(a)),                                   \
                _mm256_cvtepu8_epi16(_mm256_extracti128_si256(a, 1)))

#undef _mm512_cvtepi32_epi8
static inline __m128i low_bytes(__m512i a) {
    uint32_t words[16];
    uint8_t bytes[16];
    _mm512_storeu_si512(words, a);
    for (int i = 0; i < 16; i++) {
        bytes[i] = (uint8_t)words[i];
    }
    return _mm_loadu_si128((const __m128i *)bytes);
}
#define _mm512_cvtepi32_epi8(a) low_bytes(a)

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(a)                                                                         \
    _mm512_castsi512_ps(                                                                           \
        from_halves(_mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(a))),               \
                    _mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256(a, 1)))))

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode)                                                                   \
    _mm256_set_m128i(                                                                              \
        _mm256_cvtps_ph(_mm256_castsi256_ps(high_half(_mm512_castps_si512(a))), mode),             \
        _mm256_cvtps_ph(_mm256_castsi256_ps(low_half(_mm512_castps_si512(a))), mode))

#undef _mm512_stream_si512
#define _mm512_stream_si512(to, a)                                                                 \
    (_mm256_stream_si256((__m256i *)(to), low_half(a)),                                            \
     _mm256_stream_si256((__m256i *)(to) + 1, high_half(a)))

#undef _mm512_maskz_loadu_epi16
static inline __m512i _mm512_maskz_loadu_epi16(uint32_t mask, const void *from) {
    uint16_t halves[32] = {0};
    for (int i = 0; i < 32; i++) {
        memcpy(halves + i, (const char *)from + 2 * i, mask >> i & 1 ? 2 : 0);
    }
    return _mm512_loadu_si512(halves);
}

#undef _mm512_mask_storeu_epi16
static inline void _mm512_mask_storeu_epi16(void *to, uint32_t mask, __m512i a) {
    uint16_t halves[32];
    _mm512_storeu_si512(halves, a);
    for (int i = 0; i < 32; i++) {
        memcpy((char *)to + 2 * i, halves + i, mask >> i & 1 ? 2 : 0);
    }
}
