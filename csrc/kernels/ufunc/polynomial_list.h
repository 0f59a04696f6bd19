/* The functions of one argument that have a polynomial beside their table. */
#ifndef HALFOPS_KERNELS_UFUNC_POLYNOMIAL_LIST_H
#define HALFOPS_KERNELS_UFUNC_POLYNOMIAL_LIST_H

#include "core/base.h"

/* The ordinary arguments, for which a polynomial rounds to the table's result: those whose
 * magnitude's bits are from `least` to `most`, and with `symmetric` also zeros and negative ones.
 */
typedef struct {
    uint16_t least, most;
    bool symmetric;
} ho_domain;

/* X(name, least, most, symmetric), with a formula polynomial_<name>. 0x2b80 is 2^-40, beneath which
 * a product may be subnormal, and slow. */
#define HO_POLYNOMIALS(X)                                                                          \
    X(exp, 0x2b80, 0x42ae, true)                                                                   \
    X(log, 0x0080, 0x7f7f, false)                                                                  \
    X(tanh, 0x2b80, 0x4220, true)                                                                  \
    X(expit, 0x2b80, 0x42ae, true)                                                                 \
    X(silu, 0x2b80, 0x42ae, true)                                                                  \
    X(gelu, 0x2b80, 0x40c8, true)

#define HO_POLYNOMIAL_CONSTANT(name, ...) HO_POLYNOMIAL_##name,
enum { HO_POLYNOMIALS(HO_POLYNOMIAL_CONSTANT) HO_POLYNOMIAL_COUNT };

/* Takes this many bfloat16 values at a time. It stops before a group that is short or is not all
 * ordinary, and returns how many values it did. The output may be the input. */
enum { HO_POLYNOMIAL_GROUP = 64 };
typedef int64_t (*ho_polynomial_kernel)(const uint16_t *x, uint16_t *y, int64_t count);

#endif
