#include "plan/array.h"

#include "runtime/dispatch.h"

int64_t ho_count(int ndim, const int64_t *shape) {
    int64_t count = 1;
    for (int d = 0; d < ndim; d++) {
        count *= shape[d];
    }
    return count;
}

void ho_dense_strides(int ndim, const int64_t *shape, int64_t size, int64_t *strides) {
    for (int d = ndim - 1; d >= 0; d--) {
        strides[d] = size;
        size *= ho_max(shape[d], 1);
    }
}

void ho_broadcast_strides(const ho_array *array, int ndim, int64_t *strides) {
    for (int d = 0; d < ndim; d++) {
        const int own = d - (ndim - array->ndim);
        strides[d] = own >= 0 && array->shape[own] != 1 ? array->strides[own] : 0;
    }
}

static void swap(int64_t *a, int64_t *b) {
    const int64_t kept = *a;
    *a = *b;
    *b = kept;
}

static void swap_dimensions(ho_dims *dims, unsigned sets, int a, int b) {
    swap(&dims->shape[a], &dims->shape[b]);
    for (int set = 0; sets >> set; set++) {
        if (sets >> set & 1) {
            swap(&dims->strides[set][a], &dims->strides[set][b]);
        }
    }
}

static bool can_merge(const ho_dims *dims, unsigned sets, int outer, int inner) {
    for (int set = 0; sets >> set; set++) {
        if ((sets >> set & 1) &&
            dims->strides[set][outer] != dims->strides[set][inner] * dims->shape[inner]) {
            return false;
        }
    }
    return true;
}

/* A broadcast dimension goes outermost, where it does not break up the runs. */
static int64_t distance(int64_t stride) { return stride ? ho_abs(stride) : INT64_MAX; }

void ho_simplify(ho_dims *dims, unsigned sets, bool reorder) {
    for (int d = 1; reorder && d < dims->ndim; d++) {
        for (int at = d;
             at > 0 && distance(dims->strides[0][at - 1]) < distance(dims->strides[0][at]); at--) {
            swap_dimensions(dims, sets, at - 1, at);
        }
    }
    int kept = 0;
    for (int d = 0; d < dims->ndim; d++) {
        if (dims->shape[d] == 1) {
            continue;
        }
        if (kept > 0 && can_merge(dims, sets, kept - 1, d)) {
            dims->shape[d] *= dims->shape[--kept];
        }
        swap_dimensions(dims, sets, kept++, d);
    }
    if (kept == 0) {
        dims->shape[kept++] = 1;
        for (int set = 0; set <= HO_INDEX_STRIDES; set++) {
            dims->strides[set][0] = 0;
        }
    }
    dims->ndim = kept;
}

ho_array ho_view(const ho_array *like, const ho_dims *dims, int set) {
    return (ho_array){like->data, like->format, like->swapped,
                      dims->ndim, dims->shape,  dims->strides[set]};
}

bool ho_is_dense(const ho_array *array) {
    int64_t expected = ho_format_size(array->format);
    for (int d = array->ndim - 1; d >= 0; d--) {
        if (array->shape[d] != 1 && array->strides[d] != expected) {
            return false;
        }
        expected *= array->shape[d];
    }
    return true;
}

int64_t ho_offset(const ho_array *array, int64_t index) {
    int64_t offset = 0;
    for (int d = array->ndim - 1; d > 0; d--) {
        offset += index % array->shape[d] * array->strides[d];
        index /= array->shape[d];
    }
    return offset + index * array->strides[0];
}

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
