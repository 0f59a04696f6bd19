/* The kernels for NEON. */
#include "simd/neon.h"

#define HO_TARGET_TABLE ho_neon_kernels
#define HO_TARGET_NAME "neon"
#include "kernels/all.h"
