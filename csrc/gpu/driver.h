/* The loaded CUDA driver, and the status of a run of calls to it. */
#ifndef HALFOPS_GPU_DRIVER_H
#define HALFOPS_GPU_DRIVER_H

#include "core/base.h"
#include "gpu/driver_api.h"

typedef struct ho_gpu ho_gpu;

/* A run of operations on one device. The first failure is kept, and makes the rest do nothing. */
typedef struct {
    ho_gpu *gpu;
    bool failed, out_of_memory;
    /* The caller may set this once the call has begun; see ho_gpu_pause. */
    bool (*interrupted)(void);
    bool stopped; /* It failed because `interrupted` said so, and has no message. */
    char message[256];
} ho_gpu_call;

#define HO_DRIVER_POINTER(name, suffix, parameters)                                                \
    int(*name) parameters; // NOLINT(bugprone-macro-parentheses)
typedef struct {
    HO_DRIVER_FUNCTIONS(HO_DRIVER_POINTER)
} ho_driver_functions;
extern ho_driver_functions ho_driver;

/* Loads and starts the driver on first use. Returns the number of devices, or fails the call. */
int ho_driver_start(ho_gpu_call *call);
void ho_driver_init(void);

void ho_gpu_fail(ho_gpu_call *call, bool out_of_memory, const char *format, ...);
/* Fails the call unless `status` is success. Returns whether it is. */
bool ho_gpu_check(ho_gpu_call *call, int status, const char *function);

/* Call the driver and check the status: unless the call has failed, or, to clean up, anyway. */
#define HO_CU(call, function, ...)                                                                 \
    ((call)->failed ? false : HO_CU_ANYWAY(call, function, __VA_ARGS__))
#define HO_CU_ANYWAY(call, function, ...)                                                          \
    ho_gpu_check(call, ho_driver.function(__VA_ARGS__), #function)

#endif
