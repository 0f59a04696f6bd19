#include "gpu/architecture.h"

#include <stdio.h>
#include <stdlib.h>

static void refuse(ho_gpu_call *call, const char *name) {
    ho_gpu_fail(call, false,
                "halfops was not built for this GPU, which is %s, but for %s; see "
                "HALFOPS_CUDA_ARCHS",
                name, ho_images[ho_vendor->id].architectures);
}

/* The list begins with the oldest, and every later GPU finds machine code or PTX. */
static void check_nvidia(ho_gpu_call *call, int device) {
    const long oldest = strtol(ho_images[HO_NVIDIA].architectures + strlen("sm_"), NULL, 10);
    int handle, major, minor;
    if (HO_CU(call, cuDeviceGet, &handle, device) &&
        HO_CU(call, cuDeviceGetAttribute, &major, HO_CU_CAPABILITY_MAJOR, handle) &&
        HO_CU(call, cuDeviceGetAttribute, &minor, HO_CU_CAPABILITY_MINOR, handle) &&
        major * 10 + minor < oldest) {
        char name[32];
        (void)snprintf(name, sizeof name, "sm_%d%d", major, minor);
        refuse(call, name);
    }
}

static bool has_word(const char *words, const char *word) {
    for (size_t length; *words; words += length + strspn(words + length, " ")) {
        length = strcspn(words, " ");
        if (length == strlen(word) && memcmp(words, word, length) == 0) {
            return true;
        }
    }
    return false;
}

/* Features follow the name, as in "gfx90a:sramecc+:xnack-". The kernels suit any. */
static void check_amd(ho_gpu_call *call, int device) {
    ho_hip_device_properties properties;
    if (HO_CU(call, hipGetDeviceProperties, &properties, device)) {
        char *name = properties.architecture;
        name[strcspn(name, ":")] = 0;
        if (!has_word(ho_images[HO_AMD].architectures, name)) {
            refuse(call, name);
        }
    }
}

void ho_check_architecture(ho_gpu_call *call, int device) {
    if (!call->failed) {
        (ho_vendor->id == HO_AMD ? check_amd : check_nvidia)(call, device);
    }
}
