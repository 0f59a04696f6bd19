/* What a CPU target exports: one function pointer for each kernel. kernels/all.h fills it. */
#ifndef HALFOPS_KERNELS_TABLE_H
#define HALFOPS_KERNELS_TABLE_H

#include "core/formats.h"

/* Contiguous arrays of any alignment. An output may be the same memory as an input. */
typedef void (*ho_binary_kernel)(const void *a, const void *b, void *out, int64_t count);

typedef struct {
    const char *name;

    ho_binary_kernel logaddexp[HO_INPUT_FORMATS];
    ho_binary_kernel logaddexp2[HO_INPUT_FORMATS];
} ho_kernels;

#endif
