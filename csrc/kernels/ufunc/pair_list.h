/* The bfloat16 ufuncs that have a vector kernel. A row here and a formula named pair_<name> in one
 * of the kernels/pair_*.h files are all that a new one needs. */
#ifndef HALFOPS_KERNELS_UFUNC_PAIR_LIST_H
#define HALFOPS_KERNELS_UFUNC_PAIR_LIST_H

#include "core/base.h"

/* NumPy's name, the types (y is bfloat16, ? is bool), rough nanoseconds for an element. */
#define HO_PAIR_FLOAT_FUNCTIONS(X)                                                                 \
    X(add, "yy->y", 0.15f)                                                                         \
    X(subtract, "yy->y", 0.15f)                                                                    \
    X(multiply, "yy->y", 0.15f)                                                                    \
    X(divide, "yy->y", 0.2f)                                                                       \
    X(square, "y->y", 0.15f)                                                                       \
    X(reciprocal, "y->y", 0.2f)                                                                    \
    X(sqrt, "y->y", 0.2f)                                                                          \
    X(modf, "y->yy", 0.4f)                                                                         \
    X(fmod, "yy->y", 0.6f)                                                                         \
    X(remainder, "yy->y", 0.6f)                                                                    \
    X(floor_divide, "yy->y", 0.6f)                                                                 \
    X(divmod, "yy->yy", 1.2f)                                                                      \
    X(hypot, "yy->y", 0.7f)                                                                        \
    X(arctan2, "yy->y", 1.5f)                                                                      \
    X(power, "yy->y", 2.5f)

/* Those that need no floating-point arithmetic. */
#define HO_PAIR_BIT_FUNCTIONS(X)                                                                   \
    X(positive, "y->y", 0.05f)                                                                     \
    X(conjugate, "y->y", 0.05f)                                                                    \
    X(negative, "y->y", 0.05f)                                                                     \
    X(absolute, "y->y", 0.05f)                                                                     \
    X(fabs, "y->y", 0.05f)                                                                         \
    X(_ones_like, "y->y", 0.05f)                                                                   \
    X(sign, "y->y", 0.1f)                                                                          \
    X(copysign, "yy->y", 0.1f)                                                                     \
    X(heaviside, "yy->y", 0.1f)                                                                    \
    X(nextafter, "yy->y", 0.2f)                                                                    \
    X(maximum, "yy->y", 0.1f)                                                                      \
    X(minimum, "yy->y", 0.1f)                                                                      \
    X(fmax, "yy->y", 0.1f)                                                                         \
    X(fmin, "yy->y", 0.1f)                                                                         \
    X(clip, "yyy->y", 0.2f)                                                                        \
    X(equal, "yy->?", 0.1f)                                                                        \
    X(not_equal, "yy->?", 0.1f)                                                                    \
    X(less, "yy->?", 0.1f)                                                                         \
    X(less_equal, "yy->?", 0.1f)                                                                   \
    X(greater, "yy->?", 0.1f)                                                                      \
    X(greater_equal, "yy->?", 0.1f)                                                                \
    X(logical_and, "yy->?", 0.1f)                                                                  \
    X(logical_or, "yy->?", 0.1f)                                                                   \
    X(logical_xor, "yy->?", 0.1f)                                                                  \
    X(logical_not, "y->?", 0.05f)                                                                  \
    X(signbit, "y->?", 0.05f)

#define HO_PAIR_FUNCTIONS(X) HO_PAIR_FLOAT_FUNCTIONS(X) HO_PAIR_BIT_FUNCTIONS(X)

#define HO_PAIR_INDEX(name, ...) HO_PAIR_##name,
enum { HO_PAIR_FUNCTIONS(HO_PAIR_INDEX) HO_PAIR_COUNT };

/* Contiguous operands of any alignment, inputs first. An output may be the same memory as an input.
 * Returns HO_FP_* flags. */
typedef unsigned (*ho_pair_kernel)(char *const *data, int64_t count);

#endif
