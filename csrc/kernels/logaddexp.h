/* logaddexp and logaddexp2 of two arrays of one format. */
#ifndef HALFOPS_KERNELS_LOGADDEXP_H
#define HALFOPS_KERNELS_LOGADDEXP_H

#include "core/logaddexp.h"
#include "core/rounding.h"
#include "kernels/table.h"

HO_COLD vf settle_logaddexp(vf a, vf b, vf result, uint32_t doubtful, bool base2) {
    float as[HO_LANES], bs[HO_LANES], results[HO_LANES];
    vf_store(as, a);
    vf_store(bs, b);
    vf_store(results, result);
    for (int lane = 0; lane < HO_LANES; lane++) {
        if (doubtful >> lane & 1) {
            results[lane] = ho_logaddexp_wide(as[lane], bs[lane], base2);
        }
    }
    return vf_load(results);
}

/* The formula is one long chain of dependent operations, so several vectors go through together. */
enum { LOGADDEXP_VECTORS = HO_LANES == 1 ? 1 : 4, LOGADDEXP_STEP = LOGADDEXP_VECTORS * HO_LANES };

HO_INLINE void logaddexp_array(ho_format format, bool base2, ho_binary_kernel self, const char *a,
                               const char *b, char *out, int64_t count) {
    const int64_t size = ho_format_size(format), vector = size * HO_LANES;
    for (; count >= LOGADDEXP_STEP; count -= LOGADDEXP_STEP) {
        vf results[LOGADDEXP_VECTORS];
        vm doubtful[LOGADDEXP_VECTORS];
        uint32_t any_doubt = 0;
        HO_UNROLL
        for (int v = 0; v < LOGADDEXP_VECTORS; v++) {
            results[v] = vf_logaddexp(format, vf_load_as(format, a + v * vector),
                                      vf_load_as(format, b + v * vector), base2, &doubtful[v]);
            any_doubt |= vm_bits(doubtful[v]);
        }
        if (format != HO_F32 && HO_UNLIKELY(any_doubt)) {
            HO_UNROLL
            for (int v = 0; v < LOGADDEXP_VECTORS; v++) {
                results[v] = settle_logaddexp(vf_load_as(format, a + v * vector),
                                              vf_load_as(format, b + v * vector), results[v],
                                              vm_bits(doubtful[v]), base2);
            }
        }
        HO_UNROLL
        for (int v = 0; v < LOGADDEXP_VECTORS; v++) {
            vf_store_as(format, out + v * vector, results[v]);
        }
        a += LOGADDEXP_STEP * size;
        b += LOGADDEXP_STEP * size;
        out += LOGADDEXP_STEP * size;
    }
    if (count > 0) {
        float padded[2][LOGADDEXP_STEP] = {{0}};
        memcpy(padded[0], a, (size_t)(count * size));
        memcpy(padded[1], b, (size_t)(count * size));
        self(padded[0], padded[1], padded[0], LOGADDEXP_STEP);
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
