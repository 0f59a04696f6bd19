/* The kernels for AVX2 with FMA and F16C. */
#include "simd/avx2.h"

#define HO_TARGET_TABLE ho_avx2_kernels
#define HO_TARGET_NAME "avx2"
#include "kernels/all.h"
