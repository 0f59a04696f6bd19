/* The optimizers. A rule is a row of the table, a function that makes its scalars, and a formula
 * that takes a gradient into its state. It sees the state in float32: core/step.h says how that is
 * stored, and updates the parameter. The formulas need a lane vocabulary; the rest does not. */
#ifndef HALFOPS_CORE_STEP_RULES_H
#define HALFOPS_CORE_STEP_RULES_H

#include "core/state_blocks.h"

enum { HO_STATE_SLOTS = 3, HO_RULE_SCALARS = 6 };

/* An array of a rule's state. Arrays with the same draw round in the same direction. */
typedef struct {
    const char *name; /* of its argument; NULL past the rule's last */
    ho_draw draw;
    bool optional;
    ho_encoding encoding; /* in 8 bits */
} ho_state_slot;

/* X(NAME, name, slots...), with ho_name_scalars and vf_name below. AMSGrad's maximum shares the
 * draw of the second moment, so that it cannot be stored below it. */
#define HO_STEP_RULES(X)                                                                           \
    X(ADAM, adam, {"exp_avg", HO_SECOND_DRAW, false, HO_OVER_ROOT},                                \
      {"exp_avg_sq", HO_THIRD_DRAW, false, HO_SQUARES},                                            \
      {"max_exp_avg_sq", HO_THIRD_DRAW, true, HO_SQUARES})                                         \
    X(ADAGRAD, adagrad, {"state_sum", HO_THIRD_DRAW, false, HO_SQUARES})                           \
    X(SGD, sgd, {"momentum_buffer", HO_SECOND_DRAW, true, HO_SIGNED})                              \
    X(LION, lion, {"exp_avg", HO_SECOND_DRAW, false, HO_SIGNED})

#define HO_RULE_CONSTANT(NAME, ...) HO_##NAME,
typedef enum { HO_STEP_RULES(HO_RULE_CONSTANT) } ho_step_rule;

/* Each is computed in double and rounded once. The new parameter is
 * param * param_scale + direction * step_size. */
typedef struct {
    float grad_scale; /* negative to maximize */
    float grad_decay; /* weight decay that is added to the gradient */
    float param_scale, step_size;
    float own[HO_RULE_SCALARS];
    ho_random_key key;
} ho_step_scalars;

/* A rule's options are the arguments of its Python function, in the order of its struct. */
enum { HO_MAX_RULE_OPTIONS = 8 };

typedef struct {
    double lr, weight_decay, eps, beta1, beta2, decoupled_weight_decay, bias_correction;
} ho_adam_options;
enum { HO_MEAN_KEEP, HO_MEAN_GAIN, HO_SQUARES_KEEP, HO_SQUARES_GAIN, HO_ROOT_SCALE, HO_ADAM_EPS };

HO_INLINE void ho_adam_scalars(ho_adam_options o, double step, ho_step_scalars *s) {
    const bool decoupled = o.decoupled_weight_decay != 0, corrected = o.bias_correction != 0;
    s->grad_decay = decoupled ? 0 : (float)o.weight_decay;
    s->param_scale = decoupled ? (float)(1 - o.lr * o.weight_decay) : 1;
    s->step_size = (float)(corrected ? -o.lr / (1 - pow(o.beta1, step)) : -o.lr);
    s->own[HO_MEAN_KEEP] = (float)o.beta1;
    s->own[HO_MEAN_GAIN] = (float)(1 - o.beta1);
    s->own[HO_SQUARES_KEEP] = (float)o.beta2;
    s->own[HO_SQUARES_GAIN] = (float)(1 - o.beta2);
    s->own[HO_ROOT_SCALE] = corrected ? (float)(1 / sqrt(1 - pow(o.beta2, step))) : 1;
    s->own[HO_ADAM_EPS] = (float)o.eps;
}

typedef struct {
    double lr, weight_decay, eps, lr_decay;
} ho_adagrad_options;
enum { HO_ADAGRAD_EPS };

HO_INLINE void ho_adagrad_scalars(ho_adagrad_options o, double step, ho_step_scalars *s) {
    s->grad_decay = (float)o.weight_decay;
    s->param_scale = 1;
    s->step_size = (float)(-o.lr / (1 + (step - 1) * o.lr_decay));
    s->own[HO_ADAGRAD_EPS] = (float)o.eps;
}

typedef struct {
    double lr, weight_decay, momentum, dampening, nesterov;
} ho_sgd_options;
enum { HO_MOMENTUM, HO_SGD_GAIN, HO_NESTEROV };

/* The buffer starts at zero, and takes the first gradient undampened. */
HO_INLINE void ho_sgd_scalars(ho_sgd_options o, double step, ho_step_scalars *s) {
    s->grad_decay = (float)o.weight_decay;
    s->param_scale = 1;
    s->step_size = (float)-o.lr;
    s->own[HO_MOMENTUM] = (float)o.momentum;
    s->own[HO_SGD_GAIN] = step == 1 ? 1 : (float)(1 - o.dampening);
    s->own[HO_NESTEROV] = o.nesterov != 0 ? 1 : 0;
}

typedef struct {
    double lr, weight_decay, beta1, beta2;
} ho_lion_options;
enum { HO_SIGN_KEEP, HO_SIGN_GAIN, HO_LION_KEEP, HO_LION_GAIN };

HO_INLINE void ho_lion_scalars(ho_lion_options o, double step, ho_step_scalars *s) {
    (void)step;
    s->param_scale = (float)(1 - o.lr * o.weight_decay);
    s->step_size = (float)-o.lr;
    s->own[HO_SIGN_KEEP] = (float)o.beta1;
    s->own[HO_SIGN_GAIN] = (float)(1 - o.beta1);
    s->own[HO_LION_KEEP] = (float)o.beta2;
    s->own[HO_LION_GAIN] = (float)(1 - o.beta2);
}

/* If not, the divisor of its direction is 1. */
HO_INLINE bool ho_rule_divides(ho_step_rule rule) {
    switch (rule) {
    case HO_ADAM:
    case HO_ADAGRAD: return true;
    case HO_SGD:
    case HO_LION: return false;
    }
    HO_UNREACHABLE();
}

#if defined(HO_LANES)
/* The direction of a step. The division is left to the caller, which on a CPU does it later. */
typedef struct {
    vf dividend, divisor;
} vf_direction;

/* A formula updates the state. `present` has a bit for each slot that was given. */

HO_INLINE vf_direction vf_adam(const float *k, unsigned present, vf grad, vf *state) {
    state[0] = vf_fma(grad, vf_set(k[HO_MEAN_GAIN]), vf_mul(state[0], vf_set(k[HO_MEAN_KEEP])));
    vf squares = state[1] = vf_fma(vf_mul(grad, vf_set(k[HO_SQUARES_GAIN])), grad,
                                   vf_mul(state[1], vf_set(k[HO_SQUARES_KEEP])));
    if (present >> 2 & 1) {
        squares = state[2] = vf_select(vf_isnan(squares), squares, vf_max(squares, state[2]));
    }
    const vf_direction direction = {
        state[0], vf_fma(vf_sqrt(squares), vf_set(k[HO_ROOT_SCALE]), vf_set(k[HO_ADAM_EPS]))};
    return direction;
}

HO_INLINE vf_direction vf_adagrad(const float *k, unsigned present, vf grad, vf *state) {
    (void)present;
    state[0] = vf_fma(grad, grad, state[0]);
    const vf_direction direction = {grad, vf_add(vf_sqrt(state[0]), vf_set(k[HO_ADAGRAD_EPS]))};
    return direction;
}

HO_INLINE vf_direction vf_sgd(const float *k, unsigned present, vf grad, vf *state) {
    vf_direction direction = {grad, vf_set(1)};
    if (present & 1) {
        const vf momentum = vf_set(k[HO_MOMENTUM]);
        state[0] = vf_fma(grad, vf_set(k[HO_SGD_GAIN]), vf_mul(state[0], momentum));
        direction.dividend =
            ho_f32_bits(k[HO_NESTEROV]) ? vf_fma(state[0], momentum, grad) : state[0];
    }
    return direction;
}

/* The sign of zero is zero. That of NaN is NaN, or the weight would stand still without a trace. */
HO_INLINE vf_direction vf_lion(const float *k, unsigned present, vf grad, vf *state) {
    (void)present;
    const vf mix = vf_fma(grad, vf_set(k[HO_SIGN_GAIN]), vf_mul(state[0], vf_set(k[HO_SIGN_KEEP])));
    state[0] = vf_fma(grad, vf_set(k[HO_LION_GAIN]), vf_mul(state[0], vf_set(k[HO_LION_KEEP])));
    const vu unit = vu_or(vu_and(vf_bits(mix), vu_set(0x80000000)), vf_bits(vf_set(1)));
    const vf_direction direction = {
        vf_select(vf_lt(vf_set(0), vf_abs(mix)), vf_from_bits(unit), mix), vf_set(1)};
    return direction;
}
#endif

#endif
