/* The optimizers. A rule is a row of the table, a function that makes its scalars, and a formula
 * that takes a gradient into its state. It sees the state in float32: core/step.h says how that is
 * stored, and updates the parameter. The formulas need a lane vocabulary; the rest does not. */
#ifndef HALFOPS_CORE_STEP_RULES_H
#define HALFOPS_CORE_STEP_RULES_H

#include "core/random.h"

enum { HO_STATE_SLOTS = 3, HO_RULE_SCALARS = 6 };

/* An array of a rule's state. Arrays with the same draw round in the same direction. */
typedef struct {
    const char *name; /* of its argument; NULL past the rule's last */
    ho_draw draw;
    bool optional;
} ho_state_slot;

/* X(NAME, name, slots...), with ho_name_scalars and vf_name below. AMSGrad's maximum shares the
 * draw of the second moment, so that it cannot be stored below it. */
#define HO_STEP_RULES(X)                                                                           \
    X(ADAM, adam, {"exp_avg", HO_SECOND_DRAW, false}, {"exp_avg_sq", HO_THIRD_DRAW, false},        \
      {"max_exp_avg_sq", HO_THIRD_DRAW, true})                                                     \
    X(ADAGRAD, adagrad, {"state_sum", HO_THIRD_DRAW, false})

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
#endif

#endif
