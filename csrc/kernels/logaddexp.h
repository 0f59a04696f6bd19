/* logaddexp and logaddexp2 of two arrays of one format. */
#ifndef HALFOPS_KERNELS_LOGADDEXP_H
#define HALFOPS_KERNELS_LOGADDEXP_H

#include "core/logaddexp.h"
#include "core/rounding.h"
#include "kernels/table.h"

HO_COLD vf settle_logaddexp(ho_format format, vf a, vf b, vf result, uint32_t doubtful,
                            bool base2) {
    float as[HO_LANES], bs[HO_LANES], results[HO_LANES];
    vf_store(as, a);
    vf_store(bs, b);
    vf_store(results, result);
    for (int lane = 0; lane < HO_LANES; lane++) {
        if (doubtful >> lane & 1) {
            const float wide = ho_logaddexp_wide(as[lane], bs[lane], base2);
            results[lane] = format == HO_BF16 ? ho_bf16_to_f32(ho_bf16_from_f32(wide)) : wide;
        }
    }
    return vf_load(results);
}

enum { LOGADDEXP_BLOCK = 512 };

HO_INLINE void logaddexp_block(ho_format format, bool base2, const char *a, const char *b,
                               char *out, int64_t count) {
    const int64_t size = ho_format_size(format);
    vf staged[LOGADDEXP_BLOCK / HO_LANES];
    for (int64_t i = 0, v = 0; i < count; i += HO_LANES, v++) {
        staged[v] = vf_logaddexp_term(vf_load_as(format, a + i * size),
                                      vf_load_as(format, b + i * size), base2);
    }
    for (int64_t i = 0, v = 0; i < count; i += HO_LANES, v++) {
        ho_stream_ahead(a + i * size, 1);
        ho_stream_ahead(b + i * size, 1);
        ho_stream_ahead(out + i * size, 1);
        staged[v] = vf_logaddexp_correction(staged[v], base2);
    }
    for (int64_t i = 0, v = 0; i < count; i += HO_LANES, v++) {
        const vf x = vf_load_as(format, a + i * size), y = vf_load_as(format, b + i * size);
        vm doubtful;
        vf result = vf_logaddexp_result(format, x, y, staged[v], base2, &doubtful);
        if (format != HO_F32 && HO_UNLIKELY(vm_bits(doubtful))) {
            result = settle_logaddexp(format, x, y, result, vm_bits(doubtful), base2);
        }
        if (format == HO_BF16) {
            /* No result is a tie any more, and a NaN made from bfloat16 has no low bits to carry.
             */
            vu_store_high(out + i * size, vu_add(vf_bits(result), vu_set(0x8000)));
        } else {
            vf_store_as(format, out + i * size, result);
        }
    }
}

HO_INLINE void logaddexp_array(ho_format format, bool base2, ho_binary_kernel self, const char *a,
                               const char *b, char *out, int64_t count) {
    const int64_t size = ho_format_size(format);
    while (count >= HO_LANES) {
        const int64_t block = ho_min(count - count % HO_LANES, LOGADDEXP_BLOCK);
        logaddexp_block(format, base2, a, b, out, block);
        a += block * size;
        b += block * size;
        out += block * size;
        count -= block;
    }
    if (count > 0) {
        float padded[2][HO_LANES] = {{0}};
        memcpy(padded[0], a, (size_t)(count * size));
        memcpy(padded[1], b, (size_t)(count * size));
        self(padded[0], padded[1], padded[0], HO_LANES);
        memcpy(out, padded[0], (size_t)(count * size));
    }
}

#define LOGADDEXP_KERNEL(name, format, base2)                                                      \
    HO_COLD void name(const void *a, const void *b, void *out, int64_t count) {                    \
        logaddexp_array(format, base2, name, a, b, out, count);                                    \
    }
LOGADDEXP_KERNEL(logaddexp_bf16, HO_BF16, false)
LOGADDEXP_KERNEL(logaddexp_f16, HO_F16, false)
LOGADDEXP_KERNEL(logaddexp_f32, HO_F32, false)
LOGADDEXP_KERNEL(logaddexp2_bf16, HO_BF16, true)
LOGADDEXP_KERNEL(logaddexp2_f16, HO_F16, true)
LOGADDEXP_KERNEL(logaddexp2_f32, HO_F32, true)

#endif
