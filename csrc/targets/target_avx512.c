/* The kernels for AVX-512 F, BW, DQ and VL. */
#include "simd/avx512.h"

#define HO_TARGET_TABLE ho_avx512_kernels
#define HO_TARGET_NAME "avx512"
#include "kernels/all.h"
