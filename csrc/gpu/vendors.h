/* What the host must know about each make of GPU, beside its driver's functions. */
#ifndef HALFOPS_GPU_VENDORS_H
#define HALFOPS_GPU_VENDORS_H

#include <stdint.h>

#include "gpu/images.h"

typedef struct {
    ho_vendor_id id;
    const char *maker, *toolkit, *compiler; /* for messages */
    const char *libraries[5];               /* the driver's names, in order of preference */
    /* A driver's version counts its major and minor numbers in these units. */
    int major_unit, minor_unit;
    int oldest_driver; /* the first with memory pools */
    int multiprocessors_attribute, warp_attribute, pools_attribute;
    void *legacy_stream, *launch_end;
    int64_t most_blocks; /* in a launch */
} ho_gpu_vendor;
extern const ho_gpu_vendor ho_vendors[HO_VENDORS];

#endif
