#include "python/dtype/constants.h"

#include "python/dtype/dtype.h"
#include "python/dtype/element.h"

static npy_intp power_of_two(ho_format format, int exponent) {
    return (npy_intp)(ho_info(format).bias + exponent) << ho_info(format).fraction;
}

int ho_get_constant(PyArray_Descr *descr, int id, void *data) {
    const ho_format format = ho_dtype_of(descr)->format;
    const ho_format_info info = ho_info(format);
    if (info.bits > 16) {
        return 0; /* ho_store_element could not hold them. */
    }
    const npy_intp sign = ho_sign_bit(format), infinity = ho_infinity_bits(format);
    const npy_intp largest = infinity - 1;
    const struct {
        int id;
        npy_intp value;
    } constants[] = {
        {NPY_CONSTANT_zero, 0},
        {NPY_CONSTANT_one, power_of_two(format, 0)},
        {NPY_CONSTANT_maximum_finite, largest},
        {NPY_CONSTANT_minimum_finite, sign | largest},
        {NPY_CONSTANT_inf, infinity},
        {NPY_CONSTANT_ninf, sign | infinity},
        {NPY_CONSTANT_nan, infinity | ((npy_intp)1 << info.fraction) / 2},
        {NPY_CONSTANT_finfo_radix, power_of_two(format, 1)},
        {NPY_CONSTANT_finfo_eps, power_of_two(format, -info.fraction)},
        {NPY_CONSTANT_finfo_smallest_normal, power_of_two(format, 1 - info.bias)},
        {NPY_CONSTANT_finfo_smallest_subnormal, 1},
        /* From here on they are integers, not bits. */
        {NPY_CONSTANT_finfo_nmant, info.fraction},
        {NPY_CONSTANT_finfo_min_exp, 1 - info.bias},
        {NPY_CONSTANT_finfo_max_exp, (largest >> info.fraction) - info.bias + 1},
        {NPY_CONSTANT_finfo_decimal_digits, (npy_intp)(info.fraction * log10(2))},
    };
    for (size_t i = 0; i < HO_COUNT_OF(constants); i++) {
        if (constants[i].id != id) {
            continue;
        }
        if (id >= NPY_CONSTANT_finfo_nmant) {
            memcpy(data, &constants[i].value, sizeof(npy_intp));
        } else {
            ho_store_element(data, (uint16_t)constants[i].value, PyDataType_ISBYTESWAPPED(descr));
        }
        return 1;
    }
    return 0;
}
