/* One optimizer step on one element. Adagrad is Adam without a first moment, with both weights of
 * the second equal to 1 and no bias correction. The formula needs a lane vocabulary; the types do
 * not. */
#ifndef HALFOPS_CORE_STEP_H
#define HALFOPS_CORE_STEP_H

#include "core/formats.h"
#include "core/random.h"

/* The arrays of one parameter. */
enum { HO_PARAM, HO_GRAD, HO_MOMENTUM, HO_SQUARES, HO_MAX_SQUARES, HO_REMAINDER, HO_SLOTS };

/* The slots that a step writes, as bits. */
enum {
    HO_MOMENT_SLOTS = 1 << HO_MOMENTUM | 1 << HO_SQUARES | 1 << HO_MAX_SQUARES,
    HO_PARAM_SLOTS = 1 << HO_PARAM | 1 << HO_REMAINDER,
    HO_STEP_WRITES = HO_MOMENT_SLOTS | HO_PARAM_SLOTS
};

/* What decides the shape of the code. Kernels pass constants for the common cases. */
typedef struct {
    ho_format formats[HO_SLOTS]; /* HO_ABSENT for an array that is not given */
    bool stochastic;             /* false also when nothing is rounded to 16 bits */
} ho_step_form;

/* The forms that get code of their own, on the CPU and the GPU. Any other is correct but slower.
 * X(name, param, grad, momentum, squares, remainder, stochastic). */
#define HO_COMMON_STEPS(X)                                                                         \
    X(adam_bf16, HO_BF16, HO_BF16, HO_BF16, HO_BF16, HO_ABSENT, true)                              \
    X(adam_mixed, HO_BF16, HO_BF16, HO_F32, HO_F32, HO_ABSENT, true)                               \
    X(adam_remainder, HO_BF16, HO_BF16, HO_F32, HO_F32, HO_I16, false)                             \
    X(adam_f32, HO_F32, HO_F32, HO_F32, HO_F32, HO_ABSENT, false)                                  \
    X(adam_f16, HO_F16, HO_F16, HO_F32, HO_F32, HO_ABSENT, true)                                   \
    X(adagrad_bf16, HO_BF16, HO_BF16, HO_ABSENT, HO_BF16, HO_ABSENT, true)                         \
    X(adagrad_f32, HO_F32, HO_F32, HO_ABSENT, HO_F32, HO_ABSENT, false)                            \
    X(adagrad_mixed, HO_BF16, HO_BF16, HO_ABSENT, HO_F32, HO_ABSENT, true)

HO_INLINE ho_step_form ho_common_step(ho_format param, ho_format grad, ho_format momentum,
                                      ho_format squares, ho_format remainder, bool stochastic) {
    const ho_step_form form = {{param, grad, momentum, squares, HO_ABSENT, remainder}, stochastic};
    return form;
}

HO_INLINE bool ho_same_step_form(ho_step_form a, ho_step_form b) {
    bool same = a.stochastic == b.stochastic;
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        same = same && a.formats[slot] == b.formats[slot];
    }
    return same;
}

/* Each is computed in double and rounded once. */
typedef struct {
    float grad_scale;  /* negative to maximize */
    float grad_decay;  /* weight decay that is added to the gradient */
    float param_scale; /* decoupled weight decay: 1 - lr * weight_decay */
    float momentum_keep, momentum_gain, squares_keep, squares_gain;
    float root_scale; /* 1 / sqrt(1 - beta2^step) */
    float eps;
    float step_size; /* -lr / (1 - beta1^step) */
    ho_random_key key;
} ho_step_scalars;

#if defined(HO_LANES)
#include "core/rounding.h"

/* The float32 weight that a bfloat16 one and its remainder, in the high halves, stand for. A weight
 * that was overwritten with zero or infinity may not fit its old remainder, and then stands alone.
 */
HO_INLINE vf vf_join_master(vf weight, vf remainder) {
    const vf master = vf_from_bits(vu_add(vf_bits(weight), vu_shr_signed(vf_bits(remainder), 16)));
    return vf_select(vf_isnan(master), weight, master);
}

HO_INLINE bool ho_all_bf16(ho_step_form form) {
    bool all = true;
    HO_UNROLL
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        all &= form.formats[slot] == HO_BF16 || form.formats[slot] == HO_ABSENT;
    }
    return all;
}

HO_INLINE vf vf_round_state(ho_step_form form, int slot, vf x, vu draw) {
#if !defined(__CUDA_ARCH__)
    /* A CPU gives a NaN the payload of an operand, or none. So here its low half is zero, and no
     * draw can carry out of that. */
    if (form.stochastic && ho_all_bf16(form)) {
        return vf_from_bits(vu_add(vf_bits(x), draw));
    }
#endif
    return form.stochastic ? vf_round_by(form.formats[slot], x, draw)
                           : vf_round_nearest(form.formats[slot], x);
}

HO_INLINE vf vf_master(ho_step_form form, const vf x[HO_SLOTS]) {
    return form.formats[HO_REMAINDER] == HO_ABSENT ? x[HO_PARAM]
                                                   : vf_join_master(x[HO_PARAM], x[HO_REMAINDER]);
}

/* The first moment and the square root of the second, before they are rounded. */
typedef struct {
    vf first, root;
} vf_moments;

/* A step has three stages: the moments, the direction and the parameter. x holds what vf_load_as
 * gives for each slot, and receives what vf_store_rounded takes. `random` is a random state. */
HO_INLINE vf_moments vf_step_moments(ho_step_form form, ho_step_scalars s, vf x[HO_SLOTS],
                                     vu random) {
    vf grad = vf_mul(x[HO_GRAD], vf_set(s.grad_scale));
    /* Comparing the bits keeps this test off the vector units. */
    if (ho_f32_bits(s.grad_decay) << 1 != 0) {
        grad = vf_fma(vf_master(form, x), vf_set(s.grad_decay), grad);
    }

    vf first = grad;
    if (form.formats[HO_MOMENTUM] != HO_ABSENT) {
        first =
            vf_fma(grad, vf_set(s.momentum_gain), vf_mul(x[HO_MOMENTUM], vf_set(s.momentum_keep)));
        x[HO_MOMENTUM] = vf_round_state(form, HO_MOMENTUM, first, vu_second_draw(random));
    }
    vf squares = vf_fma(vf_mul(grad, vf_set(s.squares_gain)), grad,
                        vf_mul(x[HO_SQUARES], vf_set(s.squares_keep)));
    x[HO_SQUARES] = vf_round_state(form, HO_SQUARES, squares, vu_third_draw(random));
    if (form.formats[HO_MAX_SQUARES] != HO_ABSENT) {
        /* The same draw as above keeps the stored maximum from falling below the stored moment. */
        squares = vf_select(vf_isnan(squares), squares, vf_max(squares, x[HO_MAX_SQUARES]));
        x[HO_MAX_SQUARES] = vf_round_state(form, HO_MAX_SQUARES, squares, vu_third_draw(random));
    }

    const vf_moments moments = {first, vf_sqrt(squares)};
    return moments;
}

HO_INLINE vf vf_step_direction(ho_step_scalars s, vf_moments moments) {
    return vf_div(moments.first, vf_fma(moments.root, vf_set(s.root_scale), vf_set(s.eps)));
}

HO_INLINE void vf_step_param(ho_step_form form, ho_step_scalars s, vf x[HO_SLOTS], vu random,
                             vf direction) {
    const vf param =
        vf_fma(direction, vf_set(s.step_size), vf_mul(vf_master(form, x), vf_set(s.param_scale)));
    if (form.formats[HO_REMAINDER] != HO_ABSENT) {
        const vu master = vf_carry_to_bf16(param, vu_set(0));
        x[HO_PARAM] = vf_from_bits(vu_add(master, vu_set(0x8000)));
        x[HO_REMAINDER] = vf_from_bits(vu_shl(master, 16));
    } else {
        x[HO_PARAM] = vf_round_state(form, HO_PARAM, param, vu_first_draw(random));
    }
}

HO_INLINE void vf_step(ho_step_form form, ho_step_scalars s, vf x[HO_SLOTS], vu random) {
    vf_step_param(form, s, x, random, vf_step_direction(s, vf_step_moments(form, s, x, random)));
}

/* Load and store the HO_LANES elements from `element` of contiguous arrays. */
HO_INLINE void vf_load_slots(ho_step_form form, unsigned slots, char *const data[HO_SLOTS],
                             int64_t element, vf x[HO_SLOTS]) {
    HO_UNROLL
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        const ho_format format = form.formats[slot];
        const bool wanted = format != HO_ABSENT && (slots >> slot & 1);
        x[slot] =
            wanted ? vf_load_as(format, data[slot] + element * ho_format_size(format)) : vf_set(0);
    }
}

HO_INLINE void vf_store_slots(ho_step_form form, unsigned slots, char *const data[HO_SLOTS],
                              int64_t element, const vf x[HO_SLOTS]) {
    HO_UNROLL
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        const ho_format format = form.formats[slot];
        if (format != HO_ABSENT && (slots >> slot & 1)) {
            vf_store_rounded(format, data[slot] + element * ho_format_size(format), x[slot]);
        }
    }
}
#endif

#endif
