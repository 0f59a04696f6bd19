/* Element formats, and conversions of one value between them. Narrowing rounds once, to nearest
 * even, keeps subnormals and keeps NaN. The bfloat16 conversions use integer arithmetic alone, so
 * they depend on no floating-point mode and raise no exception. */
#ifndef HALFOPS_CORE_FORMATS_H
#define HALFOPS_CORE_FORMATS_H

#include "core/base.h"

/* The first HO_INPUT_FORMATS formats are those that kernels compute on. */
typedef enum { HO_BF16, HO_F16, HO_F32, HO_F64, HO_BOOL, HO_I16, HO_I64, HO_ABSENT } ho_format;
enum { HO_INPUT_FORMATS = 3 };

HO_INLINE int ho_format_size(ho_format format) {
    switch (format) {
    case HO_BOOL: return 1;
    case HO_F32: return 4;
    case HO_F64:
    case HO_I64: return 8;
    default: return 2;
    }
}

HO_INLINE uint32_t ho_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HO_INLINE float ho_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

HO_INLINE uint64_t ho_f64_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HO_INLINE double ho_f64_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Truncates to float32 and sets the last bit if anything was lost. Rounding that to a 16-bit
 * format, in any direction, gives what rounding the double itself would. */
HO_INLINE float ho_f32_round_to_odd(double value) {
    const uint64_t bits = ho_f64_bits(value);
    const uint32_t sign = (uint32_t)(bits >> 32) & 0x80000000u;
    const uint64_t fraction = bits & 0xfffffffffffffu;
    const int exponent = (int)(bits >> 52 & 0x7ff) - 1023 + 127;
    if (HO_UNLIKELY(exponent >= 0xff)) {
        const bool finite = exponent != 0x7ff - 1023 + 127;
        return ho_f32_from_bits(sign | (finite     ? 0x7f7fffffu
                                        : fraction ? 0x7fc00000u
                                                   : 0x7f800000u));
    }
    if (HO_UNLIKELY(exponent < -23)) {
        return ho_f32_from_bits(sign | (uint32_t)(bits << 1 != 0));
    }
    const uint64_t significand = fraction | (uint64_t)1 << 52;
    const int dropped = exponent > 0 ? 29 : 30 - exponent;
    const uint32_t kept = (uint32_t)(significand >> dropped) | (significand << (64 - dropped) != 0);
    return ho_f32_from_bits(sign | (kept + (exponent > 0 ? (uint32_t)(exponent - 1) << 23 : 0)));
}

HO_INLINE float ho_bf16_to_f32(uint16_t bits) { return ho_f32_from_bits((uint32_t)bits << 16); }

HO_INLINE uint16_t ho_bf16_from_f32(float value) {
    const uint32_t bits = ho_f32_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) {
        return (uint16_t)(bits >> 16 | 0x40);
    }
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

HO_INLINE uint16_t ho_bf16_from_f64(double value) {
    return ho_bf16_from_f32(ho_f32_round_to_odd(value));
}

HO_INLINE float ho_f16_to_f32(uint16_t bits) {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    const uint32_t magnitude = bits & 0x7fffu;
    if (magnitude < 0x400) {
        return ho_f32_from_bits(sign | ho_f32_bits((float)magnitude * 0x1p-24f));
    }
    return ho_f32_from_bits(sign |
                            ((magnitude << 13) + ((magnitude < 0x7c00 ? 112u : 224u) << 23)));
#endif
}

HO_INLINE uint16_t ho_f16_from_f32(float value) {
#if defined(__CUDA_ARCH__)
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
#else
    const uint32_t sign = ho_f32_bits(value) >> 16 & 0x8000;
    const uint32_t magnitude = ho_f32_bits(value) & 0x7fffffffu;
    if (magnitude >= 0x47800000u) {
        return (uint16_t)(sign | (magnitude > 0x7f800000u ? 0x7e00 : 0x7c00));
    }
    const int exponent = (int)(magnitude >> 23) - 112;
    if (exponent < -10) {
        return (uint16_t)sign;
    }
    const int dropped = exponent > 0 ? 13 : 14 - exponent;
    const uint32_t wide =
        exponent > 0 ? magnitude - (112u << 23) : (magnitude & 0x7fffff) | 0x800000;
    return (uint16_t)(sign | (wide + (1u << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped);
#endif
}

HO_INLINE uint16_t ho_f16_from_f64(double value) {
    return ho_f16_from_f32(ho_f32_round_to_odd(value));
}

/* One element of an input format. */
HO_INLINE float ho_load_as_f32(ho_format format, const void *from) {
    if (format == HO_F32) {
        float value;
        HO_COPY_ELEMENT(float, &value, from);
        return value;
    }
    uint16_t bits;
    HO_COPY_ELEMENT(uint16_t, &bits, from);
    return format == HO_BF16 ? ho_bf16_to_f32(bits) : ho_f16_to_f32(bits);
}

/* One element of any floating-point format. */
HO_INLINE void ho_store_f64_as(ho_format format, void *to, double value) {
    if (format == HO_F32) {
        const float narrow = (float)value;
        HO_COPY_ELEMENT(float, to, &narrow);
    } else if (format == HO_F64) {
        HO_COPY_ELEMENT(double, to, &value);
    } else {
        const uint16_t bits = format == HO_BF16 ? ho_bf16_from_f64(value) : ho_f16_from_f64(value);
        HO_COPY_ELEMENT(uint16_t, to, &bits);
    }
}

#endif
