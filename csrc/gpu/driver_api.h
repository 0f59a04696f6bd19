/* The part of the CUDA driver's binary interface that halfops uses, declared here so that building
 * the host code needs no CUDA toolkit. Handles are opaque pointers. A device address is 64 bits
 * wide and is passed like a pointer. */
#ifndef HALFOPS_GPU_DRIVER_API_H
#define HALFOPS_GPU_DRIVER_API_H

#include <stddef.h>
#include <stdint.h>

enum { HO_CU_SUCCESS = 0, HO_CU_OUT_OF_MEMORY = 2, HO_CU_NO_DEVICE = 100, HO_CU_NOT_READY = 600 };
enum { HO_CU_MULTIPROCESSOR_COUNT = 16, HO_CU_MEMORY_POOLS_SUPPORTED = 115 };
enum { HO_CU_CAPTURE_RELAXED = 2 };
enum { HO_CU_POINTER_DEVICE_ORDINAL = 9, HO_CU_POOL_RELEASE_THRESHOLD = 4 };
enum { HO_CU_STREAM_NON_BLOCKING = 1, HO_CU_EVENT_DISABLE_TIMING = 2 };
enum { HO_CU_ALLOCATION_PINNED = 1, HO_CU_LOCATION_DEVICE = 1 };

#define HO_CU_STREAM_LEGACY ((void *)1)
#define HO_CU_STREAM_PER_THREAD ((void *)2)
#define HO_CU_LAUNCH_BUFFER_POINTER ((void *)1)
#define HO_CU_LAUNCH_BUFFER_SIZE ((void *)2)

typedef struct {
    int allocation_type, handle_types, location_type, location_id;
    void *security_attributes;
    unsigned char reserved[64];
} ho_cu_pool_properties;

/* X(name, suffix of the exported symbol, parameters). Each returns a status. */
#define HO_DRIVER_FUNCTIONS(X)                                                                     \
    X(cuInit, "", (unsigned flags))                                                                \
    X(cuDriverGetVersion, "", (int *version))                                                      \
    X(cuGetErrorName, "", (int status, const char **name))                                         \
    X(cuDeviceGetCount, "", (int *count))                                                          \
    X(cuDeviceGet, "", (int *device, int ordinal))                                                 \
    X(cuDeviceGetAttribute, "", (int *value, int attribute, int device))                           \
    X(cuDeviceTotalMem, "_v2", (size_t *bytes, int device))                                        \
    X(cuDevicePrimaryCtxRetain, "", (void **context, int device))                                  \
    X(cuCtxPushCurrent, "_v2", (void *context))                                                    \
    X(cuCtxPopCurrent, "_v2", (void **context))                                                    \
    X(cuCtxGetCurrent, "", (void **context))                                                       \
    X(cuCtxGetDevice, "", (int *device))                                                           \
    X(cuCtxSynchronize, "", (void))                                                                \
    X(cuModuleLoadData, "", (void **module, const void *image))                                    \
    X(cuModuleGetFunction, "", (void **function, void *module, const char *name))                  \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, "",                                             \
      (int *blocks, void *function, int threads, size_t shared_bytes))                             \
    X(cuLaunchKernel, "",                                                                          \
      (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,        \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, \
       void **extra))                                                                              \
    X(cuMemPoolCreate, "", (void **pool, const ho_cu_pool_properties *properties))                 \
    X(cuMemPoolSetAttribute, "", (void *pool, int attribute, void *value))                         \
    X(cuMemAllocFromPoolAsync, "", (void **memory, size_t bytes, void *pool, void *stream))        \
    X(cuMemFreeAsync, "", (void *memory, void *stream))                                            \
    X(cuMemAlloc, "_v2", (void **memory, size_t bytes))                                            \
    X(cuMemFree, "_v2", (void *memory))                                                            \
    X(cuMemHostAlloc, "", (void **memory, size_t bytes, unsigned flags))                           \
    X(cuMemFreeHost, "", (void *memory))                                                           \
    X(cuMemcpyHtoDAsync, "_v2", (void *to, const void *from, size_t bytes, void *stream))          \
    X(cuMemcpyDtoHAsync, "_v2", (void *to, const void *from, size_t bytes, void *stream))          \
    X(cuMemcpyDtoDAsync, "_v2", (void *to, const void *from, size_t bytes, void *stream))          \
    X(cuPointerGetAttribute, "", (void *value, int attribute, const void *pointer))                \
    X(cuStreamCreate, "", (void **stream, unsigned flags))                                         \
    X(cuStreamGetCtx, "", (void *stream, void **context))                                          \
    X(cuStreamIsCapturing, "", (void *stream, int *status))                                        \
    X(cuThreadExchangeStreamCaptureMode, "", (int *mode))                                          \
    X(cuStreamSynchronize, "", (void *stream))                                                     \
    X(cuStreamWaitEvent, "", (void *stream, void *event, unsigned flags))                          \
    X(cuEventCreate, "", (void **event, unsigned flags))                                           \
    X(cuEventQuery, "", (void *event))                                                             \
    X(cuEventRecord, "", (void *event, void *stream))

#endif
