/* All that differs between nvcc and hipcc. It comes before any header of core/. For a host
 * compiler, tests/emulator/device.h has taken its place.
 *
 *   HO_WARP         the threads that HO_SHUFFLE_XOR reaches
 *   HO_SHUFFLE_XOR  (value, distance) gives the value of the thread whose number differs by those
 *                   bits. Every thread of the warp must take part.
 *   HO_KERNEL       (name, Parameters, resident) opens the definition of a kernel. It runs in
 *                   one-dimensional blocks of HO_BLOCK_THREADS, takes one struct, `p`, and keeps to
 *                   the registers that let `resident` blocks share a multiprocessor.
 *   HO_NATIVE_...   announce instructions that stand in for portable code */
#ifndef HALFOPS_CUDA_VENDOR_CUH
#define HALFOPS_CUDA_VENDOR_CUH

#include <stdint.h>

#define HO_DEVICE static __device__ __forceinline__

#if defined(__HIP__)

#include <hip/hip_runtime.h>

#define HO_DEVICE_CODE
/* Older compilers have only the second macro, and newer ones only the first. */
#if defined(__GFX9__) || __AMDGCN_WAVEFRONT_SIZE == 64
#define HO_WARP 64
#else
#define HO_WARP 32
#endif
#define HO_SHUFFLE_XOR(value, distance) __shfl_xor(value, distance)

/* The struct is read where the launch put it, or each thread would get a copy. The second bound
 * counts warps on each of a multiprocessor's four units, which for 64 lanes is blocks. */
#define HO_KERNEL(name, Parameters, resident)                                                      \
    HO_DEVICE void name##_body(const Parameters &p);                                               \
    extern "C" __global__ void __launch_bounds__(HO_BLOCK_THREADS, resident) name(Parameters) {    \
        name##_body(*(const Parameters *)__builtin_amdgcn_kernarg_segment_ptr());                  \
    }                                                                                              \
    HO_DEVICE void name##_body(const Parameters &p)

#define HO_NATIVE_F16
HO_DEVICE float native_f16_to_f32(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
HO_DEVICE uint16_t native_f16_from_f32(float value) {
    asm("" : "+v"(value)); /* Or the rounding is fused with the multiplication before it. */
    return __builtin_bit_cast(uint16_t, (_Float16)value);
}

#elif defined(__CUDACC__)

#define HO_DEVICE_CODE
#define HO_WARP 32
#define HO_SHUFFLE_XOR(value, distance) __shfl_xor_sync(~0u, value, distance)

/* Before Volta, a kernel that needs the address of its struct copies it to each thread. */
#if __CUDA_ARCH__ >= 700
#define HO_IN_PLACE __grid_constant__
#else
#define HO_IN_PLACE
#define HO_PARAMETERS_LACK_ADDRESS
#endif
#define HO_KERNEL(name, Parameters, resident)                                                      \
    extern "C" __global__ void __launch_bounds__(HO_BLOCK_THREADS, resident)                       \
        name(const HO_IN_PLACE Parameters p)

#define HO_NATIVE_F16
HO_DEVICE float native_f16_to_f32(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
HO_DEVICE uint16_t native_f16_from_f32(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

#define HO_NATIVE_EXP
HO_DEVICE float native_exp(float x) { return __expf(x); }

#if __CUDA_ARCH__ >= 800
#define HO_NATIVE_BF16
HO_DEVICE uint32_t native_nearest_bf16(float x) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
    return pair;
}

#define HO_NATIVE_ORDERED_MAX
HO_DEVICE float native_ordered_max(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}
#endif

#endif
#endif
