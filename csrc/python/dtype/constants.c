#include "python/dtype/constants.h"

#include <float.h>

#include "python/dtype/code.h"

/* A constant that the format lacks. */
#define NONE (-DBL_MAX)

int ho_get_constant(PyArray_Descr *descr, int id, void *data) {
    const ho_dtype *dtype = ho_dtype_of(descr);
    const ho_format_info info = ho_info(dtype->format);
    /* A format without a sign has neither zero nor subnormals. */
    const bool has_sign = ho_has_sign(dtype->format);
    const bool has_infinity = ho_infinity_bits(dtype->format);
    const int min_exponent = has_sign - info.bias;
    const double largest = ho_code_value(dtype, (uint16_t)ho_largest_bits(dtype->format));
    const double smallest = ho_code_value(dtype, has_sign);
    const struct {
        int id;
        double value;
    } constants[] = {
        {NPY_CONSTANT_zero, has_sign ? 0 : NONE},
        {NPY_CONSTANT_one, 1},
        {NPY_CONSTANT_maximum_finite, largest},
        {NPY_CONSTANT_minimum_finite, has_sign ? -largest : smallest},
        {NPY_CONSTANT_inf, has_infinity ? INFINITY : NONE},
        {NPY_CONSTANT_ninf, has_infinity ? -INFINITY : NONE},
        {NPY_CONSTANT_nan, info.specials != HO_NO_SPECIALS ? NAN : NONE},
        {NPY_CONSTANT_finfo_radix, 2},
        {NPY_CONSTANT_finfo_eps, ldexp(1, -info.fraction)},
        {NPY_CONSTANT_finfo_smallest_normal, ldexp(1, min_exponent)},
        {NPY_CONSTANT_finfo_smallest_subnormal, smallest},
        /* From here on they are integers. */
        {NPY_CONSTANT_finfo_nmant, info.fraction},
        {NPY_CONSTANT_finfo_min_exp, min_exponent},
        {NPY_CONSTANT_finfo_max_exp, ilogb(largest) + 1},
        /* With none, NumPy would print 1 as 1.e+00. */
        {NPY_CONSTANT_finfo_decimal_digits, fmax(info.fraction * log10(2), 1)},
    };
    for (size_t i = 0; i < HO_COUNT_OF(constants); i++) {
        if (constants[i].id != id || constants[i].value == NONE) {
            continue;
        }
        if (id >= NPY_CONSTANT_finfo_nmant) {
            memcpy(data, &(npy_intp){(npy_intp)constants[i].value}, sizeof(npy_intp));
        } else {
            ho_store_code(dtype, data, ho_round_to_code(dtype, constants[i].value, NULL),
                          PyDataType_ISBYTESWAPPED(descr));
        }
        return 1;
    }
    return 0;
}
