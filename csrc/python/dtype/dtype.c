#include "python/dtype/dtype.h"

#define NARROW_ROW(NAME, name, letter, summary)                                                    \
    {.format = HO_##NAME,                                                                          \
     .kind = (letter),                                                                             \
     .character = (letter),                                                                        \
     .class_name = "halfops._core." #NAME "DType",                                                 \
     .doc =                                                                                        \
         name "(value=0, /)\n--\n\n" summary " Use it as a NumPy dtype; it computes as bfloat16."}

/* With kind 'f', readers of __array_interface__ would see float16; with 'V', pandas raises. The
 * interface has only the kind and the size, so each dtype of one byte has a kind of its own. */
ho_dtype ho_dtypes[] = {
    {.format = HO_BF16,
     .kind = 'E',
     .character = 'y',
     .class_name = "halfops._core.BFloat16DType",
     .doc = "bfloat16(value=0, /)\n--\n\n"
            "A float with the range of float32 and 8 bits of precision. Use it as a NumPy dtype."},
    NARROW_ROW(E4M3FN, "float8_e4m3fn", 'j', "An 8-bit float up to 448, with no infinity."),
    NARROW_ROW(E5M2, "float8_e5m2", 'k', "An 8-bit float up to 57344, with infinities."),
    NARROW_ROW(E4M3FNUZ, "float8_e4m3fnuz", 'o', "An 8-bit float up to 240, with no -0."),
    NARROW_ROW(E5M2FNUZ, "float8_e5m2fnuz", 'r', "An 8-bit float up to 57344, with no -0."),
    NARROW_ROW(E8M0FNU, "float8_e8m0fnu", 'v', "A power of two from 2**-127 to 2**127, or NaN."),
    NARROW_ROW(E2M3FN, "float6_e2m3fn", 'w', "A 6-bit float up to 7.5, in a byte."),
    NARROW_ROW(E3M2FN, "float6_e3m2fn", 'x', "A 6-bit float up to 28, in a byte."),
    NARROW_ROW(E2M1FN, "float4_e2m1fn", 'z', "A 4-bit float up to 6, in a byte."),
};
PyArray_DTypeMeta *ho_base_dtype;
const size_t ho_dtype_count = HO_COUNT_OF(ho_dtypes);

static bool has_name_and_size(PyArray_Descr *descr, ho_format format) {
    if (PyDataType_ELSIZE(descr) != ho_format_size(format) || !descr->typeobj) {
        return false;
    }
    const char *dot = strrchr(descr->typeobj->tp_name, '.');
    return strcmp(dot ? dot + 1 : descr->typeobj->tp_name, ho_info(format).name) == 0;
}

ho_dtype *ho_find_dtype(PyArray_Descr *descr) {
    ho_dtype *const end = ho_dtypes + ho_dtype_count;
    for (ho_dtype *dtype = ho_dtypes; dtype < end; dtype++) {
        if (NPY_DTYPE(descr) == dtype->meta) {
            return dtype;
        }
    }
    for (ho_dtype *dtype = ho_dtypes; dtype < end; dtype++) {
        if (has_name_and_size(descr, dtype->format)) {
            return dtype;
        }
    }
    return NULL;
}
