/* The compiled kernels, one module for each file in cuda/. The build generates the definition. */
#ifndef HALFOPS_GPU_IMAGES_H
#define HALFOPS_GPU_IMAGES_H

enum { HO_MAX_MODULES = 8 };

typedef struct {
    const char *architectures;
    int toolkit_version; /* 1000 * major */
    struct {
        const char *name;
        const void *image;
    } modules[HO_MAX_MODULES];
} ho_gpu_images;
extern const ho_gpu_images ho_images;

#endif
