#include "plan/copy.h"

#include "runtime/dispatch.h"

static void swap_bytes(char *buffer, int64_t count, int size) {
    for (char *element = buffer; element < buffer + count * size; element += size) {
        for (int low = 0, high = size - 1; low < high; low++, high--) {
            const char kept = element[low];
            element[low] = element[high];
            element[high] = kept;
        }
    }
}

/* A run shorter than this is not worth a call. */
enum { SHORT_RUN = 8 };

HO_INLINE void copy_run(bool to_buffer, char *buffer, char *run, int64_t stride, int64_t count,
                        int size) {
    if (count < SHORT_RUN) {
        for (int64_t i = 0; i < count; i++) {
            char *in_buffer = buffer + i * size, *in_array = run + i * stride;
            memcpy(to_buffer ? in_buffer : in_array, to_buffer ? in_array : in_buffer,
                   (size_t)size);
        }
    } else if (to_buffer) {
        ho_cpu()->gather(buffer, run, stride, count, size);
    } else {
        ho_cpu()->scatter(run, stride, buffer, count, size);
    }
}

HO_INLINE void copy_sized(bool to_buffer, char *buffer, const ho_array *array, int64_t start,
                          int64_t count, int size) {
    const int inner = array->ndim - 1;
    int64_t position[HO_MAX_DIMS], offset = 0;
    for (int d = inner; d >= 0; d--) {
        position[d] = d ? start % array->shape[d] : start;
        start = d ? start / array->shape[d] : 0;
        offset += position[d] * array->strides[d];
    }
    while (count > 0) {
        const int64_t run = ho_min(count, array->shape[inner] - position[inner]);
        copy_run(to_buffer, buffer, array->data + offset, array->strides[inner], run, size);
        buffer += run * size;
        count -= run;
        for (int d = inner; d > 0; d--) {
            offset += array->strides[d - 1] - position[d] * array->strides[d];
            position[d] = 0;
            if (++position[d - 1] < array->shape[d - 1]) {
                break;
            }
        }
    }
}

HO_INLINE void copy(bool to_buffer, char *buffer, const ho_array *array, int64_t start,
                    int64_t count) {
    const int64_t size = ho_format_size(array->format);
    if (array->ndim == 1 && array->strides[0] == size) {
        char *run = array->data + start * size;
        memcpy(to_buffer ? buffer : run, to_buffer ? run : buffer, (size_t)(count * size));
        return;
    }
    switch (size) {
    case 1: copy_sized(to_buffer, buffer, array, start, count, 1); break;
    case 2: copy_sized(to_buffer, buffer, array, start, count, 2); break;
    case 4: copy_sized(to_buffer, buffer, array, start, count, 4); break;
    default: copy_sized(to_buffer, buffer, array, start, count, 8);
    }
}

void ho_gather(void *buffer, const ho_array *array, int64_t start, int64_t count) {
    copy(true, buffer, array, start, count);
    if (array->swapped) {
        swap_bytes(buffer, count, ho_format_size(array->format));
    }
}

void ho_scatter(const ho_array *array, int64_t start, void *buffer, int64_t count) {
    if (array->swapped) {
        swap_bytes(buffer, count, ho_format_size(array->format));
    }
    copy(false, buffer, array, start, count);
}
