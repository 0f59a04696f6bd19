/* The row functions. A team of threads passes over its row three times: for the maximum, for the
 * sum, and to write. The later passes usually find the row in a cache. Rows that are too few to
 * fill the device are cut into segments, which one launch summarizes and another finishes. */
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
HO_DEVICE void each_unit(const ho_row_launch &p, const Role &role, const int64_t *offsets,
                         Use use) {
    constexpr int U = HO_ROW_BATCH;
    const int64_t length = role.output < p.rows ? p.length : 0, apart = (int64_t)role.team * V;
    const int64_t batch = U * apart; /* The segments take turns by batch. */
    HO_ROLLED
    for (int64_t first = role.segment * batch + (int64_t)role.member * V; first < length;
         first += batch * p.segments) {
        Pack<V> packs[U];
        HO_UNROLL
        for (int u = 0; u < U; u++) {
            const int64_t at = first + u * apart < length ? first + u * apart : first;
            packs[u].load(F, p.data[HO_ROW_X] + offsets[HO_ROW_X] + at * p.steps[HO_ROW_X]);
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
                if (const char *mask = p.data[HO_ROW_MASK]) {
                    HO_UNROLL
                    for (int v = 0; v < V; v++) {
                        values[v] = mask[offsets[HO_ROW_MASK] + (at + v) * p.steps[HO_ROW_MASK]]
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

/* The statistic of the team's segment, for every member. */
template <ho_row_rule RULE, ho_format F, int V>
HO_DEVICE ho_partial summarize(const ho_row_launch &p, const Role &role, const int64_t *offsets) {
    constexpr ho_row_info rule = ho_row(RULE);
    static_assert(rule.statistic == HO_EXPONENTIALS);
    constexpr bool LESS_ONE = rule.less_one;
    float maximum = -FLT_MAX;
    each_unit<F, V>(p, role, offsets, [&](const float (&values)[V], int64_t) {
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            maximum = fmaxf(values[v], maximum);
        }
    });
    maximum =
        ho_key_value(share<HO_EXTREME>({0, 0, 0, (int32_t)vf_key(HO_PLAIN, maximum)}, role).key);

    double sum = 0, ones = 0;
    each_unit<F, V>(p, role, offsets, [&](const float (&values)[V], int64_t) {
        float terms = 0, count = 0;
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            const float distance = values[v] - maximum;
            count += distance == 0;
            terms += LESS_ONE && distance == 0 ? 0 : exponential<F>(distance);
        }
        sum += terms;
        ones += count;
    });
    sum = share<HO_SUM>({sum, 0, 0, 0}, role).sum;
    return {sum, maximum, LESS_ONE ? (int64_t)share<HO_SUM>({ones, 0, 0, 0}, role).sum : 0, 0};
}

template <ho_row_rule RULE, ho_format F, int V>
HO_DEVICE void finish(const ho_row_launch &p, const Role &role, const int64_t *offsets,
                      ho_partial row) {
    const float center = (float)row.center;
    const float factor = vf_row_factor(RULE, ho_row_total(RULE, row.sum, (double)row.count));
    each_unit<F, V>(p, role, offsets, [&](float (&values)[V], int64_t at) {
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            const float distance = values[v] - center;
            const float result = vf_row_finish(RULE, distance, exponential<F>(distance), factor);
            values[v] = vf_round_nearest(F, vf_row_unless_masked(RULE, values[v], result));
        }
        char *out = p.data[HO_ROW_OUT] + offsets[HO_ROW_OUT] + at * p.steps[HO_ROW_OUT];
        if constexpr (V == 1) {
            vf_store_rounded(F, out, values[0]);
        } else {
            Pack<V> pack;
            pack.set(F, values);
            pack.store(F, out);
        }
    });
}

template <ho_row_rule RULE, ho_format F, int V> HO_DEVICE void rows(const ho_row_launch &p) {
    const Role role = find_role(p.along_bits, p.tiles, p.by_columns);
    const int64_t row = ho_min(role.output, p.rows - 1);
    int64_t offsets[HO_ROW_OPERANDS];
    locate(p.axes, p.ndim, row, offsets);
    const ho_partial partial =
        p.passes & HO_SUMMARIZE ? summarize<RULE, F, V>(p, role, offsets) : p.partials[row];
    if (p.passes & HO_FINISH) {
        finish<RULE, F, V>(p, role, offsets, partial);
    } else if (role.output < p.rows && role.member == 0) {
        p.partials[row * p.segments + role.segment] = partial;
    }
}

#define ROW_KERNEL(name, RULE, F, VECTORS)                                                         \
    HO_KERNEL(ho_##name, ho_row_launch, 3) {                                                       \
        rows<RULE, F, (VECTORS) ? HO_VECTOR_BYTES / ho_format_size(F) : 1>(p);                     \
    }
HO_ROW_KERNELS(ROW_KERNEL)
