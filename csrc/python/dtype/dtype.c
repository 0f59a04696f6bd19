#include "python/dtype/dtype.h"

/* With kind 'f', readers of __array_interface__ would see float16; with 'V', pandas raises. */
ho_dtype ho_dtypes[] = {
    {.format = HO_BF16,
     .kind = 'E',
     .character = 'y',
     .class_name = "halfops._core.BFloat16DType",
     .doc = "bfloat16(value=0, /)\n--\n\n"
            "A float with the range of float32 and 8 bits of precision. Use it as a NumPy dtype."},
};
const size_t ho_dtype_count = HO_COUNT_OF(ho_dtypes);

static bool has_name_and_size(PyArray_Descr *descr, ho_format format) {
    if (PyDataType_ELSIZE(descr) != ho_format_size(format) || !descr->typeobj) {
        return false;
    }
    const char *dot = strrchr(descr->typeobj->tp_name, '.');
    return strcmp(dot ? dot + 1 : descr->typeobj->tp_name, ho_info(format).name) == 0;
}

ho_dtype *ho_find_dtype(PyArray_Descr *descr) {
    for (ho_dtype *dtype = ho_dtypes; dtype < ho_dtypes + ho_dtype_count; dtype++) {
        if (NPY_DTYPE(descr) == dtype->meta || has_name_and_size(descr, dtype->format)) {
            return dtype;
        }
    }
    return NULL;
}
