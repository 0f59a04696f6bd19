/* The kernels in portable C, one lane wide. */
#include "core/lane.h"

#define HO_TARGET_TABLE ho_scalar_kernels
#define HO_TARGET_NAME "scalar"
#include "kernels/all.h"
