#include "digest.h"

#include <inttypes.h>
#include <stdio.h>

#include "core/random.h"

static uint64_t counter, digest;

static const struct {
    int exponent_bits, fraction_bits;
} layouts[] = {[HO_BF16] = {8, 7}, [HO_F16] = {5, 10}, [HO_F32] = {8, 23}, [HO_F64] = {11, 52}};

static uint64_t draw(void) { return ho_mix64(counter += HO_STREAM_STRIDE); }
uint32_t draw_below(uint32_t limit) { return (uint32_t)((draw() >> 32) * limit >> 32); }

/* Zeros, subnormals, infinities, NaNs, and the ends of the narrower formats' ranges. The fraction
 * is a run of ones, or one bit and its neighbours, which makes ties and near-ties. */
static uint64_t edge(int top, int fraction_bits) {
    static const int from_bias[] = {0,   -1,  1,   7,   15,  16,   23,  -14,
                                    -15, -24, -25, 127, 128, -127, -134};
    const int ends[] = {0, 0, 0, 1, top - 1, top, top};
    const int64_t exponent = draw_below(2)
                                 ? ends[draw_below(HO_COUNT_OF(ends))]
                                 : top / 2 + from_bias[draw_below(HO_COUNT_OF(from_bias))];
    const uint64_t bit = (uint64_t)1 << draw_below((uint32_t)fraction_bits + 1);
    const uint64_t fractions[] = {0, 0, 0, bit, bit - 1, bit + 1, 3 * bit, -bit};
    const uint64_t fraction = fractions[draw_below(HO_COUNT_OF(fractions))];
    return (uint64_t)ho_max(0, ho_min(exponent, top)) << fraction_bits |
           (fraction & (((uint64_t)1 << fraction_bits) - 1));
}

static uint64_t element(ho_format format, flavour kind) {
    if (kind == ANY_BITS || format > HO_F64) {
        return draw();
    }
    const int fraction_bits = layouts[format].fraction_bits;
    const int top = (1 << layouts[format].exponent_bits) - 1;
    const uint64_t sign = (uint64_t)draw_below(2) << (8 * ho_format_size(format) - 1);
    if (kind == EDGES || (kind >= FEW_EDGES && draw_below(kind == FEW_EDGES ? 150 : 4) == 0)) {
        return sign | edge(top, fraction_bits);
    }
    const uint64_t exponent = top / 2 + (kind == NARROW ? -draw_below(2) : 5 - draw_below(14));
    return sign | exponent << fraction_bits | draw() >> (64 - fraction_bits);
}

void fill(void *to, ho_format format, int64_t count, flavour kind) {
    const size_t size = (size_t)ho_format_size(format);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = element(format, kind);
        memcpy((char *)to + i * size, &bits, size);
    }
}

void digest_word(uint64_t word) { digest = ho_mix64(digest + HO_STREAM_STRIDE) ^ word; }

static bool is_nan(ho_format format, uint64_t bits) {
    const int fraction_bits = layouts[format].fraction_bits;
    const uint64_t magnitudes = UINT64_MAX >> (65 - 8 * ho_format_size(format));
    return (bits & magnitudes) > magnitudes >> fraction_bits << fraction_bits;
}

void digest_array(const void *from, ho_format format, int64_t count) {
    const size_t size = (size_t)ho_format_size(format);
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)from + i * size, size);
        digest_word(format <= HO_F64 && is_nan(format, bits) ? UINT64_MAX : bits);
    }
}

void report(const char *name) {
    printf("%016" PRIx64 " %s\n", digest, name);
    counter = digest = 0;
}
