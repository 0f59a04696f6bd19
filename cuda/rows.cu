/* The row functions. A team of threads takes a row's statistic in one pass, and writes in a second.
 * Each thread keeps its last batch in registers between them, so a row of one batch a thread is
 * read once, and a longer one at most twice. Rows that are too few to fill the device are cut into
 * segments, which one launch summarizes and another finishes. */
#include "pack.cuh"
#include "partials.cuh"

/* One array serves every accumulation. */
HO_DEVICE ho_partial *posted_partials() {
    __shared__ ho_partial posted[HO_BLOCK_THREADS];
    return posted;
}

/* Merges a partial over the team, and gives every member the same result. */
template <ho_accumulation A> HO_DEVICE ho_partial share(ho_partial partial, const Role &role) {
    ho_partial *posted = posted_partials();
    const int high = role.low * role.team, from_first = role.member * role.low;
    HO_ROLLED
    for (int distance = role.low; distance < high && distance < HO_WARP; distance *= 2) {
        partial = ho_merge(A, partial, exchange<A>(partial, distance));
    }
    if (high <= HO_WARP) {
        return exchange<A>(partial, from_first);
    }
    const int apart = role.low < HO_WARP ? HO_WARP : role.low;
    if ((threadIdx.x & (apart - role.low)) == 0) {
        posted[threadIdx.x] = partial;
    }
    __syncthreads();
    const ho_partial *team = posted + threadIdx.x - from_first;
    partial = team[0];
    HO_ROLLED
    for (int other = apart; other < high; other += apart) {
        partial = ho_merge(A, partial, team[other]);
    }
    __syncthreads();
    return partial;
}

/* A thread's way along its row, and the batch that it holds: units of V elements, from position
 * `first`. The members of a team take neighbouring units, and the segments take turns by batch. */
template <ho_format F, int V> struct Cursor {
    static constexpr int U = HO_ROW_BATCH, SIZE = ho_format_size(F);

    const ho_row_launch &p;
    int64_t offsets[HO_ROW_OPERANDS];
    int64_t first, stride; /* from one of the thread's batches to its next */
    int apart;             /* from one unit to the next */
    int valid;             /* The other units are past the row's end. */
    Pack<V> packs[U];

    /* Holds the thread's first batch, which may be empty. */
    __device__ __forceinline__ Cursor(const ho_row_launch &launch, const Role &role, int64_t row)
        : p(launch), apart(role.team * V) {
        locate(p.axes, p.ndim, row, offsets);
        stride = (int64_t)U * apart * p.segments;
        first = role.output < p.rows ? (int64_t)role.segment * U * apart + (int64_t)role.member * V
                                     : p.length;
        load();
    }

    __device__ __forceinline__ char *address(int operand, int64_t at) const {
        const int64_t step = V > 1 && operand != HO_ROW_MASK ? SIZE : p.steps[operand];
        return p.data[operand] + offsets[operand] + at * step;
    }

    /* Goes on to the next batch, or back to the one before. Stays, if there is none. */
    __device__ __forceinline__ bool move(bool forward) {
        if (!valid || !(forward ? has_next() : first >= stride)) {
            return false;
        }
        first += forward ? stride : -stride;
        load();
        return true;
    }

    __device__ __forceinline__ bool has_next() const { return first + stride < p.length; }

    /* Calls use(values, position) for each unit that is held, with -inf where masked. */
    template <class Use> __device__ __forceinline__ void each_unit(Use use) const {
        HO_UNROLL
        for (int u = 0; u < U; u++) {
            if (u < valid) {
                float values[V];
                HO_UNROLL
                for (int v = 0; v < V; v++) {
                    values[v] = packs[u].get(F, v);
                }
                use(values, position(u));
            }
        }
    }

  private:
    __device__ __forceinline__ int64_t position(int u) const { return first + (int64_t)u * apart; }

    __device__ __forceinline__ void load() {
        valid = 0;
        HO_UNROLL
        for (int u = 0; u < U; u++) {
            packs[u] = {};
            if (position(u) < p.length) {
                packs[u].load(F, address(HO_ROW_X, position(u)));
                valid++;
            }
        }
        if (p.data[HO_ROW_MASK]) {
            HO_UNROLL
            for (int u = 0; u < U; u++) {
                if (u < valid) {
                    hide(packs[u], load_mask(address(HO_ROW_MASK, position(u))));
                }
            }
        }
    }

    /* A byte for each element of a unit. */
    __device__ __forceinline__ uint64_t load_mask(const char *mask) const {
        if (V > 1 && p.steps[HO_ROW_MASK] == 1 && (uintptr_t)mask % V == 0) {
            return V == 8 ? *(const uint64_t *)mask : *(const uint32_t *)mask;
        }
        uint64_t shown = 0;
        HO_ROLLED
        for (int v = 0; v < V; v++) {
            shown |= (uint64_t)(uint8_t)mask[v * p.steps[HO_ROW_MASK]] << 8 * v;
        }
        return shown;
    }

    static __device__ __forceinline__ void hide(Pack<V> &pack, uint64_t shown) {
        constexpr uint32_t HIDDEN = ho_sign_bit(F) | ho_infinity_bits(F),
                           ALL = ~0u >> (32 - 8 * SIZE);
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            uint32_t &word = pack.words[v * SIZE / 4];
            const int shift = v * SIZE % 4 * 8;
            word = shown >> 8 * v & 0xff ? word : (word & ~(ALL << shift)) | HIDDEN << shift;
        }
    }
};

/* The special-function unit loses too much for a float32 result when the argument is large. */
template <ho_format F> HO_DEVICE float exponential(float x) {
    return F == HO_F32 ? vf_exp_nonpositive(x) : quick_exp(x);
}

/* The largest of `maximum` and the batch, passing over NaNs. */
template <ho_format F, int V> HO_DEVICE float largest(const Cursor<F, V> &cursor, float maximum) {
    cursor.each_unit([&](const float (&values)[V], int64_t) {
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            maximum = fmaxf(values[v], maximum);
        }
    });
    return maximum;
}

/* Adds the batch's terms about `maximum`, which no element so far exceeds. The earlier terms are
 * rescaled in double, so a row that keeps rising gathers no error from it. */
template <bool LESS_ONE, ho_format F, int V>
HO_DEVICE void add_terms(ho_partial &total, const Cursor<F, V> &cursor, float maximum) {
    if (total.sum != 0 || total.count != 0) {
        total = ho_merge(HO_EXPONENTIALS, total, {0, maximum, 0, 0});
    }
    total.center = maximum;
    int ones = 0;
    cursor.each_unit([&](const float (&values)[V], int64_t) {
        float terms = 0;
        HO_UNROLL
        for (int v = 0; v < V; v++) {
            const float distance = values[v] - maximum;
            ones += LESS_ONE && distance == 0;
            terms += LESS_ONE && distance == 0 ? 0 : exponential<F>(distance);
        }
        total.sum += terms;
    });
    total.count += ones;
}

/* The statistic of the team's segment, for every member. Leaves the cursor at its last batch. */
template <ho_row_rule RULE, ho_format F, int V>
HO_DEVICE ho_partial summarize(Cursor<F, V> &cursor, const Role &role) {
    constexpr ho_row_info rule = ho_row(RULE);
    static_assert(rule.statistic == HO_EXPONENTIALS);
    constexpr bool LESS_ONE = rule.less_one;
    ho_partial total = ho_empty_partial(HO_EXPONENTIALS);
    HO_ROLLED
    for (; cursor.has_next(); cursor.move(true)) {
        add_terms<LESS_ONE>(total, cursor, largest(cursor, (float)total.center));
    }
    /* The last batch is taken about the team's maximum, so that the members' sums simply add. */
    const int32_t key = (int32_t)vf_key(HO_PLAIN, largest(cursor, (float)total.center));
    add_terms<LESS_ONE>(total, cursor, ho_key_value(share<HO_EXTREME>({0, 0, 0, key}, role).key));
    total.sum = share<HO_SUM>(total, role).sum;
    if (LESS_ONE) {
        total.count = (int64_t)share<HO_SUM>({(double)total.count, 0, 0, 0}, role).sum;
    }
    return total;
}

/* Writes the batch that is held, and then the thread's others. */
template <ho_row_rule RULE, ho_format F, int V>
HO_DEVICE void finish(Cursor<F, V> &cursor, ho_partial row, bool forward) {
    const float center = (float)row.center;
    const float factor = vf_row_factor(RULE, ho_row_total(RULE, row.sum, (double)row.count));
    HO_ROLLED
    do {
        cursor.each_unit([&](float (&values)[V], int64_t at) {
            HO_UNROLL
            for (int v = 0; v < V; v++) {
                const float distance = values[v] - center;
                const float result =
                    vf_row_finish(RULE, distance, exponential<F>(distance), factor);
                values[v] = vf_round_nearest(F, vf_row_unless_masked(RULE, values[v], result));
            }
            char *out = cursor.address(HO_ROW_OUT, at);
            if constexpr (V == 1) {
                vf_store_rounded(F, out, values[0]);
            } else {
                Pack<V> pack;
                pack.set(F, values);
                pack.store(F, out);
            }
        });
    } while (cursor.move(forward));
}

template <ho_row_rule RULE, ho_format F, int V> HO_DEVICE void rows(const ho_row_launch &p) {
    const Role role = find_role(p.along_bits, p.tiles, p.by_columns);
    const int64_t row = ho_min(role.output, p.rows - 1);
    Cursor<F, V> cursor(p, role, row);
    const bool summarizes = p.passes & HO_SUMMARIZE;
    const ho_partial partial = summarizes ? summarize<RULE>(cursor, role) : p.partials[row];
    if (p.passes & HO_FINISH) {
        finish<RULE>(cursor, partial, !summarizes);
    } else if (role.output < p.rows && role.member == 0) {
        p.partials[row * p.segments + role.segment] = partial;
    }
}

#define ROW_KERNEL(name, RULE, F, VECTORS)                                                         \
    HO_KERNEL(ho_##name, ho_row_launch, 3) {                                                       \
        rows<RULE, F, (VECTORS) ? HO_VECTOR_BYTES / ho_format_size(F) : 1>(p);                     \
    }
HO_ROW_KERNELS(ROW_KERNEL)
