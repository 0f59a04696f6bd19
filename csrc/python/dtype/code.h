/* One element of any of our dtypes. Its own bits are its code. */
#ifndef HALFOPS_PYTHON_DTYPE_CODE_H
#define HALFOPS_PYTHON_DTYPE_CODE_H

#include "python/dtype/dtype.h"
#include "python/dtype/element.h"

static inline uint16_t ho_load_code(const ho_dtype *dtype, const void *from, bool swap) {
    return ho_is_narrow(dtype->format) ? *(const uint8_t *)from : ho_load_element(from, swap);
}

static inline void ho_store_code(const ho_dtype *dtype, void *to, uint16_t code, bool swap) {
    if (ho_is_narrow(dtype->format)) {
        *(uint8_t *)to = (uint8_t)code;
    } else {
        ho_store_element(to, code, swap);
    }
}

/* The bfloat16 of the same value. */
static inline uint16_t ho_widen_code(const ho_dtype *dtype, uint16_t code) {
    return ho_is_narrow(dtype->format) ? dtype->widened[(uint8_t)code] : code;
}

static inline double ho_code_value(const ho_dtype *dtype, uint16_t code) {
    return ho_element_value(ho_widen_code(dtype, code));
}

/* Rounds to nearest, in any floating-point mode. `flags` may be NULL, and otherwise gets
 * HO_FP_OVERFLOW, HO_FP_INVALID or 0. */
uint16_t ho_round_to_code(const ho_dtype *dtype, double value, unsigned *flags);

/* Fills in the tables of a narrow row. */
void ho_tabulate_codes(ho_dtype *dtype);

#endif
