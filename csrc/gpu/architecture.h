/* Whether this build has kernels for a device. */
#ifndef HALFOPS_GPU_ARCHITECTURE_H
#define HALFOPS_GPU_ARCHITECTURE_H

#include "gpu/driver.h"

/* Fails the call if it has none. It makes no context, so other processes keep the device. */
void ho_check_architecture(ho_gpu_call *call, int device);

#endif
