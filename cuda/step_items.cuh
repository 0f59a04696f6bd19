/* The list of parameters of a launch of optimizer steps. Each has a range of blocks. */
#ifndef HALFOPS_CUDA_STEP_ITEMS_CUH
#define HALFOPS_CUDA_STEP_ITEMS_CUH

#include "kernel.cuh"

/* A reference that may point into `p` needs its address. */
#if defined(HO_PARAMETERS_LACK_ADDRESS)
using FoundItem = ho_step_item;
#else
using FoundItem = const ho_step_item &;
#endif

HO_DEVICE FoundItem find_item(const ho_step_launch &p) {
    if (!p.items) {
        return p.only;
    }
    int low = 0;
    for (int high = p.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        const bool has_begun = p.items[middle].first_block <= blockIdx.x;
        low = has_begun ? middle : low;
        high = has_begun ? high : middle;
    }
    return p.items[low];
}

#endif
