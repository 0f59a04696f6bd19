/* ndarray.astype between bfloat16 and the other floats, with the exceptions that NumPy's casts to
 * float16 raise: overflow, and underflow when a value under the smallest normal one is changed. */
#ifndef HALFOPS_KERNELS_ASTYPE_H
#define HALFOPS_KERNELS_ASTYPE_H

#include "core/rounding.h"

/* The fast paths check this many values at a time. */
enum { ASTYPE_GROUP = 4 * HO_LANES };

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

/* How many elements to do first, so that the stores of a long loop do not straddle cache lines. */
HO_INLINE int64_t astype_head(const void *out, unsigned size, int64_t count) {
    return count < 1024 ? 0 : (int64_t)(-(uintptr_t)out % sizeof(vu) / size);
}

static unsigned astype_to_f32(const void *in, void *out, int64_t count) {
    const char *from = in;
    char *to = out;
    int64_t i = astype_head(out, 4, count);
    astype_any(HO_BF16, HO_F32, from, to, i);
    for (; i + 4 * HO_LANES <= count; i += 4 * HO_LANES) {
        ho_stream_ahead(from + 2 * i, 2 * sizeof(vu));
        ho_stream_ahead(to + 4 * i, 4 * sizeof(vu));
        HO_UNROLL for (int64_t k = 0; k < 4 * HO_LANES; k += HO_LANES) {
            vu_store(to + 4 * (i + k), vu_load_high(from + 2 * (i + k)));
        }
    }
    return astype_any(HO_BF16, HO_F32, from + 2 * i, to + 4 * i, count - i);
}

/* Rounds on halves, twice as many at once. A group takes the general way if it must round a value
 * that is subnormal, may overflow or is NaN. */
static unsigned astype_from_f32(const void *in, void *out, int64_t count) {
    enum { STEP = 2 * HO_LANES, VECTORS = ASTYPE_GROUP / STEP };
    const char *from = in;
    char *to = out;
    int64_t i = astype_head(out, 2, count);
    unsigned flags = astype_any(HO_F32, HO_BF16, from, to, i);
    for (; i + ASTYPE_GROUP <= count; i += ASTYPE_GROUP) {
        ho_stream_ahead(from + 4 * i, (int64_t)4 * ASTYPE_GROUP);
        ho_stream_ahead(to + 2 * i, (int64_t)2 * ASTYPE_GROUP);
        vu rounded[VECTORS], unusual = vu_set(0);
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            vu low, high;
            vh_load_split(from + 4 * (i + k * STEP), &low, &high);
            /* Sizes under 0x80 stay above the bound, and those over 0x7f7e wrap round to it. */
            const vu distance = vh_sub(vh_set(0xff7e), vu_and(high, vh_set(0x7fff)));
            unusual = vu_or(unusual, vu_and(vh_gt_signed(distance, vh_set(0xfefe)), low));
            /* The low half, with the high one's last bit to break a tie, against 0x8000. */
            const vu excess = vu_xor(vu_or(low, vu_and(high, vh_set(1))), vh_set(0x8000));
            rounded[k] = vh_sub(high, vh_gt_signed(excess, vu_set(0)));
        }
        if (HO_UNLIKELY(vu_any(unusual))) {
            flags |= astype_any(HO_F32, HO_BF16, from + 4 * i, to + 2 * i, ASTYPE_GROUP);
            continue;
        }
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            vu_store(to + 2 * (i + k * STEP), rounded[k]);
        }
    }
    return flags | astype_any(HO_F32, HO_BF16, from + 4 * i, to + 2 * i, count - i);
}

/* The vocabulary has no float64; compilers vectorise this loop. */
static unsigned astype_to_f64(const void *in, void *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, (const char *)in + 2 * i, sizeof bits);
        const double value = ho_bf16_to_f32(bits);
        memcpy((char *)out + 8 * i, &value, sizeof value);
    }
    return 0;
}

HO_COLD unsigned astype_from_any_f64(const char *in, char *out, int64_t count) {
    float odd[ASTYPE_GROUP];
    for (int64_t i = 0; i < count; i++) {
        double value;
        memcpy(&value, in + 8 * i, sizeof value);
        odd[i] = ho_f32_round_to_odd(value);
    }
    return astype_any(HO_F32, HO_BF16, (const char *)odd, out, count);
}

/* The high word of a double, with the low one folded into its last bit, is enough to round it.
 * Where the result is normal, a change of bias makes that a float32, rounded to odd. */
static unsigned astype_from_f64(const void *in, void *out, int64_t count) {
    enum { BIAS_CHANGE = (1023 - 127) << 20, VECTORS = ASTYPE_GROUP / HO_LANES };
    const char *from = in;
    char *to = out;
    unsigned flags = 0;
    int64_t i = 0;
    for (; i + ASTYPE_GROUP <= count; i += ASTYPE_GROUP) {
        vu rounded[VECTORS], outside = vu_set(0);
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            /* Each double's quarters 0 and 2, and 1 and 3. Every target is little-endian. */
            vu even, odd;
            vh_load_split(from + 8 * (i + k * HO_LANES), &even, &odd);
            const vu sticky = vu_min_signed(vu_and(vu_or(even, odd), vu_set(0xffff)), vu_set(1));
            const vu size = vu_or(vu_or(vu_and(odd, vu_set(0x7fff0000)), vu_shr(even, 16)), sticky);
            const vu rebiased = vu_max_signed(vu_sub(size, vu_set(BIAS_CHANGE)), vu_set(0));
            /* The sign bit is set by a size near overflow, and by a tiny one that is not zero. */
            const vu tiny = vu_and(vu_sub(rebiased, vu_set(1 << 20)), vu_sub(vu_set(0), size));
            outside = vu_or(outside, vu_or(tiny, vu_sub(vu_set(254 << 20), rebiased)));
            const vu bits = vu_or(vu_shl(rebiased, 3), vu_and(odd, vu_set(0x80000000)));
            rounded[k] = vu_add(bits, vf_nearest_increment(vf_from_bits(bits)));
        }
        if (HO_UNLIKELY(vm_bits(vu_gt_signed(vu_set(0), outside)))) {
            flags |= astype_from_any_f64(from + 8 * i, to + 2 * i, ASTYPE_GROUP);
            continue;
        }
        HO_UNROLL for (int64_t k = 0; k < VECTORS; k++) {
            vu_store_high(to + 2 * (i + k * HO_LANES), rounded[k]);
        }
    }
    return flags | astype_from_any_f64(from + 8 * i, to + 2 * i, count - i);
}

#endif
