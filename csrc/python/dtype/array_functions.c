#include "python/dtype/array_functions.h"

#include "python/dtype/convert.h"
#include "python/dtype/dot.h"
#include "python/dtype/element.h"
#include "python/dtype/sort.h"

/* Without a source, the destination is swapped in place. */
void ho_copy_elements(void *to, npy_intp to_stride, void *from, npy_intp from_stride,
                      npy_intp count, int swap, void *Py_UNUSED(array)) {
    const char *source = from ? from : to;
    const npy_intp stride = from ? from_stride : to_stride;
    if (to_stride == 2 && stride == 2 && !swap) {
        memmove(to, source, 2 * (size_t)count);
    } else if (to_stride == 2 && stride == 0 && count > 0) {
        const uint16_t bits = ho_load_element(source, swap);
        for (npy_intp i = 0; i < count; i++) {
            ho_store_element((char *)to + 2 * i, bits, false);
        }
    } else {
        for (npy_intp i = 0; i < count; i++) {
            ho_store_element((char *)to + i * to_stride, ho_load_element(source + i * stride, swap),
                             false);
        }
    }
}

static void copy_element(void *to, void *from, int swap, void *Py_UNUSED(array)) {
    ho_store_element(to, ho_load_element(from ? from : to, swap), false);
}

static npy_bool is_nonzero(void *data, void *array) {
    const bool swap = array && PyArray_ISBYTESWAPPED((PyArrayObject *)array);
    return (ho_load_element(data, swap) & 0x7fff) != 0;
}

/* np.arange sets two elements and asks for the rest. Their rounded difference is no good as a step:
 * for arange(256, 300) it is zero. So each thread keeps the last two values as they were given. */
static _Thread_local struct {
    const void *element;
    double value;
} recent[2];

void ho_note_element(const void *element, double value) {
    recent[0] = recent[1];
    recent[1].element = element;
    recent[1].value = value;
}

static int fill_range(void *data, npy_intp count, void *Py_UNUSED(array)) {
    uint16_t *elements = data;
    double first[2];
    for (int i = 0; i < 2; i++) {
        const bool known =
            recent[i].element == elements + i && ho_bf16_from_f64(recent[i].value) == elements[i];
        first[i] = known ? recent[i].value : ho_element_value(elements[i]);
    }
    for (npy_intp i = 2; i < count; i++) {
        elements[i] = ho_bf16_from_f64(first[0] + (double)i * (first[1] - first[0]));
    }
    return 0;
}

/* As for NumPy's own numbers, a void without fields gets the bytes, cut short or padded. */
static void cast_to_void(void *from, void *to, npy_intp count, void *Py_UNUSED(from_array),
                         void *to_array) {
    const npy_intp size = PyArray_ITEMSIZE((PyArrayObject *)to_array);
    memset(to, 0, (size_t)(size * count));
    for (npy_intp i = 0; i < count; i++) {
        memcpy((char *)to + i * size, (char *)from + 2 * i, (size_t)ho_min(size, 2));
    }
}

void ho_fill_array_functions(PyArray_ArrFuncs *functions) {
    functions->cast[NPY_VOID] = cast_to_void;
    functions->copyswap = copy_element;
    functions->copyswapn = ho_copy_elements;
    functions->nonzero = is_nonzero;
    functions->dotfunc = ho_dot;
    functions->fill = fill_range;
    functions->fromstr = ho_read_from_string;
    functions->scanfunc = ho_read_from_file;
    ho_fill_order_functions(functions);
}
