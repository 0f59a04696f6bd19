#include "runtime/dispatch.h"

#include "runtime/platform.h"

extern const ho_kernels ho_avx2_kernels, ho_avx512_kernels, ho_neon_kernels;

static const struct {
    const ho_kernels *kernels;
    bool (*is_supported)(void);
} targets[] = {
    {&ho_scalar_kernels, NULL},
#if defined(__x86_64__)
    {&ho_avx2_kernels, ho_cpu_has_avx2},
    {&ho_avx512_kernels, ho_cpu_has_avx512},
#elif defined(__aarch64__)
    {&ho_neon_kernels, NULL},
#endif
};

_Atomic(const ho_kernels *) ho_selected_kernels;

const ho_kernels *ho_cpu_target(int index) {
    for (size_t i = 0; i < HO_COUNT_OF(targets); i++) {
        if ((!targets[i].is_supported || targets[i].is_supported()) && index-- == 0) {
            return targets[i].kernels;
        }
    }
    return NULL;
}

const ho_kernels *ho_cpu_select_widest(void) {
    const ho_kernels *kernels = NULL;
    for (int i = 0; ho_cpu_target(i); i++) {
        kernels = ho_cpu_target(i);
    }
    atomic_store(&ho_selected_kernels, kernels);
    return kernels;
}

bool ho_cpu_select(const char *name) {
    const ho_kernels *kernels;
    for (int i = 0; (kernels = ho_cpu_target(i)); i++) {
        if (strcmp(kernels->name, name) == 0) {
            atomic_store(&ho_selected_kernels, kernels);
            return true;
        }
    }
    return false;
}
