/* The kernels of polynomial_list.h. A formula is not within a bound of its function, only on the
 * same side of every bfloat16 tie. tools/fit_for_rounding.py makes the coefficients, from a model
 * of each operation here. */
#ifndef HALFOPS_KERNELS_UFUNC_POLYNOMIALS_H
#define HALFOPS_KERNELS_UFUNC_POLYNOMIALS_H

#include "core/elementary.h"
#include "kernels/block.h"
#include "kernels/ufunc/pair_arithmetic.h"
#include "kernels/ufunc/polynomial_list.h"

HO_INLINE vf polynomial_at(vf x, const float *coefficients, int count) {
    vf sum = vf_set(coefficients[0]);
    HO_UNROLL
    for (int i = 1; i < count; i++) {
        sum = vf_horner(sum, x, coefficients[i]);
    }
    return sum;
}
#define POLYNOMIAL(x, coefficients) polynomial_at(x, coefficients, HO_COUNT_OF(coefficients))

/* Splits x * factor into an integer n and the rest, which it returns. *power is 2^n. */
HO_INLINE vf polynomial_reduce(vf x, float factor, vf *power) {
    const vf shifter = vf_set(0x1.8p23f + 127), shifted = vf_fma(x, vf_set(factor), shifter);
    *power = vf_from_bits(vu_shl(vf_bits(shifted), 23));
    return vf_fma(x, vf_set(factor), vf_sub(shifter, shifted));
}

HO_INLINE vf polynomial_exp(vf x) {
    static const float c[] = {0x1.36fa22p-7f, 0x1.c9604cp-5f, 0x1.ec032cp-3f, 0x1.62e1a6p-1f,
                              0x1.00001ap+0f};
    vf power;
    const vf rest = polynomial_reduce(x, (float)HO_LOG2E, &power);
    return vf_mul(POLYNOMIAL(rest, c), power);
}

HO_INLINE vf polynomial_log(vf x) {
    static const float c[] = {-0x1.33b72ap-3f, 0x1.da3f60p-3f,  -0x1.03d024p-2f,
                              0x1.5302b8p-2f,  -0x1.ffef6ep-2f, 0x1.0002bep+0f};
    /* x is 2^n (1 + rest), with 1 + rest from just under the root of a half to twice that. */
    const vu above = vu_sub(vf_bits(x), vu_set(0x3f350000));
    const vf rest =
        vf_sub(vf_from_bits(vu_sub(vf_bits(x), vu_and(above, vu_set(0xff800000)))), vf_set(1));
    const vf shifter = vf_set(0x1.8p23f);
    const vf n = vf_sub(vf_from_bits(vu_add(vu_shr_signed(above, 23), vf_bits(shifter))), shifter);
    return vf_fma(n, vf_set(0x1.62e42cp-1f), vf_mul(POLYNOMIAL(rest, c), rest));
}

HO_INLINE vf polynomial_tanh(vf x) {
    static const float c[] = {0x1.4f50c4p-7f, 0x1.c85ea4p-5f, 0x1.eb72fcp-3f, 0x1.62ea1ep-1f};
    vf power;
    const vf rest = polynomial_reduce(vf_abs(x), 2 * (float)HO_LOG2E, &power);
    const vf less_one = vf_fma(POLYNOMIAL(rest, c), vf_mul(rest, power), vf_sub(power, vf_set(1)));
    return wide_with_sign(vf_div(less_one, vf_add(less_one, vf_set(2))), x);
}

/* top / (1 + e^-x) */
HO_INLINE vf polynomial_logistic(vf top, vf x, const float c[5]) {
    vf power;
    const vf rest = polynomial_reduce(x, -(float)HO_LOG2E, &power);
    return vf_div(top, vf_fma(polynomial_at(rest, c, 5), power, vf_set(1)));
}

HO_INLINE vf polynomial_expit(vf x) {
    static const float c[] = {0x1.31665ap-7f, 0x1.cc303ep-5f, 0x1.ec14a6p-3f, 0x1.62dbdap-1f,
                              0x1.fffffap-1f};
    return polynomial_logistic(vf_set(1), x, c);
}

HO_INLINE vf polynomial_silu(vf x) {
    static const float c[] = {0x1.4fa918p-7f, 0x1.ca393ap-5f, 0x1.ebcc16p-3f, 0x1.62df9cp-1f, 1};
    return polynomial_logistic(x, x, c);
}

/* The normal distribution's tail is its density times a ratio of cubics. */
HO_INLINE vf polynomial_gelu(vf x) {
    static const float c[] = {0x1.2ae266p-7f, 0x1.d55390p-5f, 0x1.ed8a90p-3f, 0x1.62b940p-1f,
                              0x1.ffd2e8p-1f},
                       above[] = {-0x1.2a73e0p-18f, 0x1.ddbfc6p-5f, 0x1.1460eap-2f, 0x1.0016dep-1f},
                       below[] = {0x1.2a7cd2p-3f, 0x1.5da888p-1f, 0x1.566ebep+0f, 1};
    vf power;
    const vf size = vf_abs(x), ratio = vf_div(POLYNOMIAL(size, above), POLYNOMIAL(size, below));
    const vf rest = polynomial_reduce(vf_mul(x, x), -(float)HO_LOG2E / 2, &power);
    const vf tail = vf_mul(vf_mul(size, power), POLYNOMIAL(rest, c));
    /* This maximum keeps the sign of a zero. */
    return vf_fma(vf_neg(tail), ratio, vf_max(vf_set(-0.0f), x));
}

/* The sign bit of each half that is not ordinary. */
HO_INLINE vu polynomial_outside(ho_domain domain, vu x) {
    const vu size = halves_magnitude(x), small = vh_sub(size, vh_set(domain.least));
    return vu_or(vh_sub(vh_set(domain.most), size),
                 domain.symmetric ? vu_and(small, vh_sub(vu_set(0), size)) : vu_or(small, x));
}

HO_INLINE int64_t polynomial_map(vf (*formula)(vf), ho_domain domain, const uint16_t *x,
                                 uint16_t *y, int64_t count) {
    enum { STEP = 2 * HO_LANES };
    int64_t start = 0;
    for (; start + HO_POLYNOMIAL_GROUP <= count; start += HO_POLYNOMIAL_GROUP) {
        ho_stream_ahead(x + start, (int64_t)2 * HO_POLYNOMIAL_GROUP);
        ho_stream_ahead(y + start, (int64_t)2 * HO_POLYNOMIAL_GROUP);
        vu pairs[HO_POLYNOMIAL_GROUP / STEP], outside = vu_set(0);
        HO_UNROLL_VECTORS
        for (int64_t v = 0; v < HO_POLYNOMIAL_GROUP / STEP; v++) {
            pairs[v] = vu_load(x + start + v * STEP);
            outside = vu_or(outside, polynomial_outside(domain, pairs[v]));
        }
        if (HO_UNLIKELY(vu_any(vu_and(outside, vh_set(PAIR_SIGN))))) {
            break;
        }
        HO_UNROLL_VECTORS
        for (int64_t v = 0; v < HO_POLYNOMIAL_GROUP / STEP; v++) {
            const vu even = vu_add(vf_bits(formula(pair_even(pairs[v]))), vu_set(0x8000));
            const vu odd = vu_add(vf_bits(formula(pair_odd(pairs[v]))), vu_set(0x8000));
            vu_store(y + start + v * STEP, vh_join_high(even, odd));
        }
    }
    return start;
}

#define POLYNOMIAL_KERNEL(name, ...)                                                               \
    static int64_t polynomial_kernel_##name(const uint16_t *x, uint16_t *y, int64_t count) {       \
        return polynomial_map(polynomial_##name, (ho_domain){__VA_ARGS__}, x, y, count);           \
    }
HO_POLYNOMIALS(POLYNOMIAL_KERNEL)
#define POLYNOMIAL_ENTRY(name, ...) polynomial_kernel_##name,

#endif
