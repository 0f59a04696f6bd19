/* The functions through which NumPy works on bfloat16 arrays outside ufuncs and casts. */
#include "python/dtype_parts.h"

/* Without a source, the destination is swapped in place. */
static void copy_swap_many(void *to, npy_intp to_stride, void *from, npy_intp from_stride,
                           npy_intp count, int swap, void *Py_UNUSED(array)) {
    const char *source = from ? from : to;
    const npy_intp stride = from ? from_stride : to_stride;
    for (npy_intp i = 0; i < count; i++) {
        ho_store_element((char *)to + i * to_stride, ho_load_element(source + i * stride, swap),
                         false);
    }
}

static void copy_swap(void *to, void *from, int swap, void *array) {
    copy_swap_many(to, 0, from, 0, 1, swap, array);
}

static npy_bool is_nonzero(void *data, void *array) {
    const bool swap = array && PyArray_ISBYTESWAPPED((PyArrayObject *)array);
    return (ho_load_element(data, swap) & 0x7fff) != 0;
}

void ho_fill_array_functions(PyArray_ArrFuncs *functions) {
    functions->copyswap = copy_swap;
    functions->copyswapn = copy_swap_many;
    functions->nonzero = is_nonzero;
}
