/* What every kernel file starts from. */
#ifndef HALFOPS_CUDA_KERNEL_CUH
#define HALFOPS_CUDA_KERNEL_CUH

#include "core/lane.h"
#include "core/launch.h"
#include "core/rounding.h"

/* Opens the definition of a kernel. It runs in one-dimensional blocks of HO_BLOCK_THREADS, takes one
 * struct, `p`, and keeps to the registers that let `resident` blocks share a multiprocessor. */
#ifndef HO_KERNEL
#define HO_KERNEL(name, Parameters, resident)                                                      \
    extern "C" __global__ void __launch_bounds__(HO_BLOCK_THREADS, resident)                       \
        name(const __grid_constant__ Parameters p)
#endif

#define HO_DEVICE static __device__ __forceinline__

#endif
