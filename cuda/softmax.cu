/* softmax and log_softmax. A team of threads passes over its row three times: for the maximum, for
 * the sum, and to write. The later passes usually find the row in a cache. */
#include "pack.cuh"
#include "partials.cuh"

/* Merges a partial over the team, and gives every member the result. */
template <ho_accumulation A> HO_DEVICE ho_partial share(ho_partial partial, const Role &role) {
    __shared__ ho_partial merged[HO_BLOCK_THREADS];
    partial = merge_team<A>(partial, role.low, role.low * role.team);
    if (role.member == 0) {
        merged[threadIdx.x] = partial;
    }
    __syncthreads();
    partial = merged[threadIdx.x - role.member * role.low];
    __syncthreads();
    return partial;
}

/* Calls use(values, position) for each of the thread's units of V elements, with -inf where masked.
 */
template <ho_format F, int V, class Use>
HO_DEVICE void each_unit(const ho_softmax_launch &p, const Role &role, const int64_t *offsets,
                         Use use) {
    constexpr int U = HO_SOFTMAX_BATCH;
    const int64_t length = role.output < p.rows ? p.length : 0, apart = (int64_t)role.team * V;
    HO_ROLLED
    for (int64_t first = (int64_t)role.member * V; first < length; first += U * apart) {
        Pack<V> packs[U];
        HO_UNROLL
        for (int u = 0; u < U; u++) {
            const int64_t at = first + u * apart < length ? first + u * apart : first;
            packs[u].load(F, p.data[HO_SOFTMAX_X] + offsets[HO_SOFTMAX_X] +
                                 at * p.steps[HO_SOFTMAX_X]);
        }
        HO_UNROLL
        for (int u = 0; u < U; u++) {
            const int64_t at = first + u * apart;
            if (at < length) {
                float values[V];
                HO_UNROLL
                for (int v = 0; v < V; v++) {
                    values[v] = packs[u].get(F, v);
                }
                if (const char *mask = p.data[HO_SOFTMAX_MASK]) {
                    HO_UNROLL
                    for (int v = 0; v < V; v++) {
                        values[v] =
                            mask[offsets[HO_SOFTMAX_MASK] + (at + v) * p.steps[HO_SOFTMAX_MASK]]
                                ? values[v]
                                : -INFINITY;
                    }
                }
                use(values, at);
            }
        }
    }
}

/* The special-function unit loses too much for a float32 result when the argument is large. */
template <ho_format F> HO_DEVICE float exponential(float x) {
    return F == HO_F32 ? vf_exp_nonpositive(x) : quick_exp(x);
}

template <ho_format F, int V, bool LOG> HO_DEVICE void softmax(const ho_softmax_launch &p) {
    const Role role = find_role(p.along_bits, gridDim.x, p.by_columns);
    int64_t offsets[HO_SOFTMAX_OPERANDS];
    locate(p.axes, p.ndim, ho_min(role.output, p.rows - 1), offsets);

    float maximum = -FLT_MAX;
    each_unit<F, V>(p, role, offsets, [&](const float (&values)[V], int64_t) {
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            maximum = fmaxf(values[v], maximum);
        }
    });
    maximum =
        ho_key_value(share<HO_EXTREME>({0, 0, 0, (int32_t)vf_key(HO_PLAIN, maximum)}, role).key);

    /* For the logarithm, the maxima are counted apart, so that log1p sees the small terms whole. */
    double sum = 0, ones = 0;
    each_unit<F, V>(p, role, offsets, [&](const float (&values)[V], int64_t) {
        float terms = 0, count = 0;
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            const float shifted = values[v] - maximum;
            count += shifted == 0;
            terms += LOG && shifted == 0 ? 0 : exponential<F>(shifted);
        }
        sum += terms;
        ones += count;
    });
    sum = share<HO_SUM>({sum, 0, 0, 0}, role).sum;
    const float factor = LOG ? log1pf((float)(sum + (share<HO_SUM>({ones, 0, 0, 0}, role).sum - 1)))
                             : 1 / (float)sum;

    each_unit<F, V>(p, role, offsets, [&](float (&values)[V], int64_t at) {
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            const float shifted = values[v] - maximum,
                        result = LOG ? shifted - factor : exponential<F>(shifted) * factor;
            values[v] = vf_round_nearest(F, values[v] != -INFINITY ? result : LOG ? -INFINITY : 0);
        }
        char *out = p.data[HO_SOFTMAX_OUT] + offsets[HO_SOFTMAX_OUT] + at * p.steps[HO_SOFTMAX_OUT];
        if constexpr (V == 1) {
            vf_store_rounded(F, out, values[0]);
        } else {
            Pack<V> pack;
            pack.set(F, values);
            pack.store(F, out);
        }
    });
}

#define SOFTMAX_KERNEL(name, F, LOG, VECTORS)                                                      \
    HO_KERNEL(ho_##name##_##F, ho_softmax_launch, 3) {                                             \
        softmax<HO_##F, !(VECTORS) ? 1 : HO_##F == HO_F32 ? 4 : 8, LOG>(p);                        \
    }
HO_EACH_SOFTMAX(SOFTMAX_KERNEL)
