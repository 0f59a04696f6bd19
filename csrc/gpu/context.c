#include "gpu/context.h"

bool ho_enter_context(ho_gpu_call *call, ho_context *context) {
    if (ho_vendor->id == HO_AMD) {
        return HO_CU(call, hipGetDevice, &context->displaced) &&
               HO_CU(call, hipSetDevice, context->ordinal);
    }
    void *primary;
    if (!context->primary && HO_CU(call, cuDevicePrimaryCtxRetain, &primary, context->handle)) {
        context->primary = primary;
    }
    return HO_CU(call, cuCtxPushCurrent, context->primary);
}

void ho_leave_context(ho_gpu_call *call, const ho_context *context) {
    void *popped;
    if (ho_vendor->id == HO_AMD) {
        HO_CU_ANYWAY(call, hipSetDevice, context->displaced);
    } else {
        HO_CU_ANYWAY(call, cuCtxPopCurrent, &popped);
    }
}

int ho_current_device(ho_gpu_call *call, int count) {
    void *context;
    int current, handle;
    if (ho_vendor->id == HO_AMD) {
        return HO_CU(call, hipGetDevice, &current) ? current : 0;
    }
    if (HO_CU(call, cuCtxGetCurrent, &context) && context &&
        HO_CU(call, cuCtxGetDevice, &current)) {
        for (int device = 0; device < count && HO_CU(call, cuDeviceGet, &handle, device);
             device++) {
            if (handle == current) {
                return device;
            }
        }
    }
    return 0;
}

/* A default stream is the current device's. */
static bool is_default(const void *stream) {
    return stream == HO_CU_STREAM_LEGACY || stream == HO_CU_STREAM_PER_THREAD;
}

static bool has_hip_stream(ho_gpu_call *call, int device, void *stream) {
    const int owner =
        is_default(stream) ? ho_current_device(call, 0) : ho_driver.hipGetStreamDeviceId(stream);
    if (owner == device) {
        return true;
    }
    /* For a handle that is no stream, this gives the error. */
    HO_CU(call, cuStreamSynchronize, stream == HO_CU_STREAM_LEGACY ? HO_HIP_STREAM_LEGACY : stream);
    return false;
}

static bool has_cuda_stream(ho_gpu_call *call, const void *ours, void *stream) {
    void *context = NULL;
    if (is_default(stream)) {
        HO_CU(call, cuCtxGetCurrent, &context);
    } else {
        HO_CU(call, cuStreamGetCtx, stream, &context);
    }
    /* A thread that has no context can only mean ours. */
    if (!context || context == ours) {
        return true;
    }
    if (HO_CU(call, cuCtxPushCurrent, context)) {
        HO_CU(call, cuStreamSynchronize, stream);
        HO_CU_ANYWAY(call, cuCtxPopCurrent, &context);
    }
    return false;
}

bool ho_context_has_stream(ho_gpu_call *call, ho_context context, void *stream) {
    return call->failed ||
           (ho_vendor->id == HO_AMD ? has_hip_stream(call, context.ordinal, stream)
                                    : has_cuda_stream(call, context.primary, stream));
}
