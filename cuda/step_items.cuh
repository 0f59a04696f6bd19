/* The list of parameters of a launch of optimizer steps. Each has a range of blocks. */
#ifndef HALFOPS_CUDA_STEP_ITEMS_CUH
#define HALFOPS_CUDA_STEP_ITEMS_CUH

#include "kernel.cuh"

HO_DEVICE const ho_step_item &find_item(const ho_step_launch &p) {
    if (!p.items) {
        return p.only;
    }
    int low = 0;
    for (int high = p.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (p.items[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return p.items[low];
}

#endif
