/* One operation a kernel, for check_kernels.py to read what a compiler makes of each. */
#include "kernel.cuh"

struct Operands {
    float *x;
};

#define PROBE(name, expression)                                                                    \
    HO_KERNEL(name, Operands, 1) {                                                                 \
        [[maybe_unused]] const float a = p.x[threadIdx.x], b = p.x[256 + threadIdx.x],             \
                                     c = p.x[512 + threadIdx.x];                                   \
        p.x[threadIdx.x] = (expression);                                                           \
    }

PROBE(probe_product_and_sum, vf_add(vf_mul(a, b), c))
PROBE(probe_fma, vf_fma(a, b, c))
PROBE(probe_division, vf_div(a, b))
PROBE(probe_root, vf_sqrt(a))
PROBE(probe_half_of_fma, ho_f32_from_bits(ho_f16_from_f32(vf_fma(a, b, c))))
PROBE(probe_warp, ho_f32_from_bits(0x7a00 + HO_WARP))
