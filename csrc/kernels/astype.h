/* ndarray.astype between bfloat16 and the other floats, with the exceptions that NumPy's casts to
 * float16 raise: overflow, and underflow when a value under the smallest normal one is changed. */
#ifndef HALFOPS_KERNELS_ASTYPE_H
#define HALFOPS_KERNELS_ASTYPE_H

#include "core/rounding.h"

/* One vector. Sets the bit of each lane that overflows or underflows. */
HO_INLINE void astype_lanes(ho_format from, ho_format to, const char *in, char *out,
                            uint32_t *overflows, uint32_t *underflows) {
    const vf x = vf_load_as(from, in), size = vf_abs(x);
    vf_store_as(to, out, x);
    if (from == HO_F16 || to == HO_F32) {
        return;
    }
    /* Adding this rounds a tiny value to a multiple of the smallest subnormal. */
    const vf shifter = vf_set(to == HO_F16 ? 0x1p-1f : 0x1p-110f);
    const vf lost = vf_abs(vf_sub(vf_sub(vf_add(size, shifter), shifter), size));
    const vf smallest_normal = vf_set(to == HO_F16 ? 0x1p-14f : 0x1p-126f);
    const vf rounds_to_infinity = vf_set(to == HO_F16 ? 0x1.ffep15f : 0x1.ffp127f);
    *underflows |= vm_bits(vm_and(vf_lt(size, smallest_normal), vf_lt(vf_set(0), lost)));
    *overflows |= vm_bits(vm_and(vf_le(rounds_to_infinity, size), vf_lt(size, vf_set(INFINITY))));
}

HO_INLINE unsigned astype_any(ho_format from, ho_format to, const char *in, char *out,
                              int64_t count) {
    const int64_t in_size = ho_format_size(from), out_size = ho_format_size(to);
    uint32_t overflows = 0, underflows = 0;
    int64_t i = 0;
    for (; i + HO_LANES <= count; i += HO_LANES) {
        astype_lanes(from, to, in + i * in_size, out + i * out_size, &overflows, &underflows);
    }
    if (i < count) {
        char padded[HO_LANES * sizeof(float)] = {0};
        memcpy(padded, in + i * in_size, (size_t)((count - i) * in_size));
        astype_lanes(from, to, padded, padded, &overflows, &underflows);
        memcpy(out + i * out_size, padded, (size_t)((count - i) * out_size));
    }
    return (overflows ? HO_FP_OVERFLOW : 0) | (underflows ? HO_FP_UNDERFLOW : 0);
}

static unsigned astype_from_f16(const void *in, void *out, int64_t count) {
    return astype_any(HO_F16, HO_BF16, in, out, count);
}

static unsigned astype_to_f16(const void *in, void *out, int64_t count) {
    return astype_any(HO_BF16, HO_F16, in, out, count);
}

/* A store that straddles two cache lines costs double, and NumPy aligns to 16 bytes only. */
static unsigned astype_to_f32(const void *in, void *out, int64_t count) {
    const int64_t head = count < 256 ? 0 : (int64_t)(-(uintptr_t)out % 64 / 4);
    const char *from = in;
    char *to = out;
    int64_t i = 0;
    for (; i < head; i++) {
        astype_any(HO_BF16, HO_F32, from + 2 * i, to + 4 * i, 1);
    }
    for (; i + 4 * HO_LANES <= count; i += 4 * HO_LANES) {
        HO_UNROLL for (int64_t k = 0; k < 4 * HO_LANES; k += HO_LANES) {
            vu_store(to + 4 * (i + k), vu_load_high(from + 2 * (i + k)));
        }
    }
    return astype_any(HO_BF16, HO_F32, from + 2 * i, to + 4 * i, count - i);
}

/* Rounds on halves, twice as many at once. A group with a NaN, an infinity or a value that may
 * raise an exception takes the general way. */
static unsigned astype_from_f32(const void *in, void *out, int64_t count) {
    enum { STEP = 2 * HO_LANES, VECTORS = 4, GROUP = STEP * VECTORS };
    const char *from = in;
    char *to = out;
    unsigned flags = 0;
    int64_t i = 0;
    for (; i + GROUP <= count; i += GROUP) {
        vu rounded[VECTORS], largest = vu_set(0), tiny_and_inexact = vu_set(0);
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            vu low, high;
            vh_load_split(from + 4 * (i + k * STEP), &low, &high);
            const vu size = vu_and(high, vh_set(0x7fff));
            largest = vh_max_signed(largest, size);
            tiny_and_inexact =
                vu_or(tiny_and_inexact, vu_and(vh_gt_signed(vh_set(0x80), size), low));
            /* The low half, with the high one's last bit to break a tie, against 0x8000. */
            const vu excess = vu_xor(vu_or(low, vu_and(high, vh_set(1))), vh_set(0x8000));
            rounded[k] = vh_sub(high, vh_gt_signed(excess, vu_set(0)));
        }
        const vu unusual = vu_or(tiny_and_inexact, vh_gt_signed(largest, vh_set(0x7f7e)));
        if (HO_UNLIKELY(vm_bits(vu_eq(unusual, vu_set(0))) != (1u << HO_LANES) - 1)) {
            flags |= astype_any(HO_F32, HO_BF16, from + 4 * i, to + 2 * i, GROUP);
            continue;
        }
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            vu_store(to + 2 * (i + k * STEP), rounded[k]);
        }
    }
    return flags | astype_any(HO_F32, HO_BF16, from + 4 * i, to + 2 * i, count - i);
}

/* The vocabulary has no float64, so these two are plain loops that compilers vectorise. */
static unsigned astype_to_f64(const void *in, void *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, (const char *)in + 2 * i, sizeof bits);
        const double value = ho_bf16_to_f32(bits);
        memcpy((char *)out + 8 * i, &value, sizeof value);
    }
    return 0;
}

/* The high word of a double, with the low one folded into its last bit, is enough to round it. In
 * float32's normal range that becomes a float32, rounded to odd, by a change of bias. */
static unsigned astype_from_f64(const void *in, void *out, int64_t count) {
    enum { BLOCK = 256, BIAS_CHANGE = (1023 - 127) << 20 };
    unsigned flags = 0;
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t length = ho_min(BLOCK, count - start);
        const char *from = (const char *)in + 8 * start;
        uint32_t odd[BLOCK], largest = 0, below_smallest = UINT32_MAX;
        for (int64_t i = 0; i < length; i++) {
            uint32_t low, high; /* Every target is little-endian. */
            memcpy(&low, from + 8 * i, sizeof low);
            memcpy(&high, from + 8 * i + 4, sizeof high);
            const uint32_t size = (high & 0x7fffffff) | (low < 1 ? low : 1);
            odd[i] = (high & 0x80000000) | ((size > BIAS_CHANGE ? size : BIAS_CHANGE) - BIAS_CHANGE)
                                               << 3;
            largest = size > largest ? size : largest;
            below_smallest = size - 1 < below_smallest ? size - 1 : below_smallest;
        }
        if (largest >= BIAS_CHANGE + (255 << 20) || below_smallest < BIAS_CHANGE + (1 << 20) - 1) {
            for (int64_t i = 0; i < length; i++) {
                double value;
                memcpy(&value, from + 8 * i, sizeof value);
                odd[i] = ho_f32_bits(ho_f32_round_to_odd(value));
            }
        }
        flags |= astype_from_f32(odd, (char *)out + 2 * start, length);
    }
    return flags;
}

#endif
