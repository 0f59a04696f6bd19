/* The choice of a CPU target. */
#ifndef HALFOPS_RUNTIME_DISPATCH_H
#define HALFOPS_RUNTIME_DISPATCH_H

#include <stdatomic.h>

#include "kernels/table.h"

extern const ho_kernels ho_scalar_kernels;

/* For ho_cpu alone, which short loops call too often for it to be a function of its own. */
extern _Atomic(const ho_kernels *) ho_selected_kernels;
const ho_kernels *ho_cpu_select_widest(void);

/* The kernels in use: at first, the fastest that this processor runs. */
HO_INLINE const ho_kernels *ho_cpu(void) {
    const ho_kernels *kernels = atomic_load_explicit(&ho_selected_kernels, memory_order_relaxed);
    return HO_UNLIKELY(!kernels) ? ho_cpu_select_widest() : kernels;
}

/* Converts contiguous elements, rounding to nearest. */
HO_INLINE void ho_convert(ho_format to, void *out, ho_format from, const void *in, int64_t count) {
    ho_cpu()->cast(&(ho_cast){.from = from, .to = to},
                   &(ho_block){.data = {out, (char *)in}, .count = count});
}

/* The targets that this processor runs, slowest first; NULL past the last. */
const ho_kernels *ho_cpu_target(int index);

/* False if this processor runs no target of that name. */
bool ho_cpu_select(const char *name);

#endif
