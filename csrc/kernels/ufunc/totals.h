/* One row of a sum that NumPy keeps in bfloat16, with float32 totals beside it:
 * loops/running_totals.h. */
#ifndef HALFOPS_KERNELS_UFUNC_TOTALS_H
#define HALFOPS_KERNELS_UFUNC_TOTALS_H

#include "core/rounding.h"

static int64_t add_to_totals(float *totals, char *rounded, const char *x, int64_t count) {
    const vu high = vu_set(0xffff0000);
    int64_t i = 0;
    for (; i + HO_LANES <= count; i += HO_LANES) {
        const vf kept = vf_load(totals + i), shown = vf_load_as(HO_BF16, rounded + 2 * i);
        const vm agree = vu_eq(vu_and(vf_nearest_bf16(kept), high), vf_bits(shown));
        const vf total = vf_add(vf_select(agree, kept, shown), vf_load_as(HO_BF16, x + 2 * i));
        const vm overflows = vf_le(vf_set(0x1.ffp127f), vf_abs(total));
        if (HO_UNLIKELY(vm_bits(vm_or(overflows, vf_isnan(total))))) {
            break;
        }
        vf_store(totals + i, total);
        vf_store_as(HO_BF16, rounded + 2 * i, total);
    }
    return i;
}

#endif
