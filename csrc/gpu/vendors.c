#include "gpu/vendors.h"

#include "core/launch.h"
#include "gpu/driver_api.h"
#include "runtime/platform.h"

const ho_gpu_vendor ho_vendors[HO_VENDORS] = {
    {
        .id = HO_NVIDIA,
        .maker = "NVIDIA",
        .toolkit = "CUDA",
        .compiler = "nvcc",
        .libraries = {HO_CUDA_LIBRARY},
        .major_unit = 1000,
        .minor_unit = 10,
        .oldest_driver = 11020,
        .multiprocessors_attribute = HO_CU_MULTIPROCESSOR_COUNT,
        .warp_attribute = HO_CU_WARP_SIZE,
        .pools_attribute = HO_CU_MEMORY_POOLS_SUPPORTED,
        .legacy_stream = HO_CU_STREAM_LEGACY,
        .launch_end = HO_CU_LAUNCH_END,
        .most_blocks = INT32_MAX,
    },
    {
        .id = HO_AMD,
        .maker = "AMD",
        .toolkit = "ROCm",
        .compiler = "hipcc",
        .libraries = {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"},
        .major_unit = 10000000,
        .minor_unit = 100000,
        .oldest_driver = 50200000,
        .multiprocessors_attribute = HO_HIP_MULTIPROCESSOR_COUNT,
        .warp_attribute = HO_HIP_WARP_SIZE,
        .pools_attribute = HO_HIP_MEMORY_POOLS_SUPPORTED,
        .legacy_stream = HO_HIP_STREAM_LEGACY,
        .launch_end = HO_HIP_LAUNCH_END,
        .most_blocks = UINT32_MAX / HO_BLOCK_THREADS, /* The hardware counts a grid's threads. */
    },
};
