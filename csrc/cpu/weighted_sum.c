#include "cpu/weighted_sum.h"

#include "plan/copy.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

enum { BLOCK = 2048 };

static unsigned sum_task(void *context, int64_t task) {
    const ho_weighted_sum *sum = context;
    const int64_t start = task * BLOCK,
                  count = ho_min(BLOCK, ho_count(sum->out.ndim, sum->out.shape) - start);
    double sums[BLOCK], stored[BLOCK];
    float wide[BLOCK];
    ho_dims dims;
    for (int64_t k = 0; k < sum->count; k++) {
        const ho_array term = ho_flatten_term(sum, &sum->terms[k].array, &dims);
        const double weight = sum->terms[k].weight;
        ho_gather(stored, &term, start, count);
        ho_convert(HO_F32, wide, term.format, stored, count);
        for (int64_t i = 0; i < count; i++) {
            sums[i] = k ? sums[i] + weight * wide[i] : weight * wide[i];
        }
    }
    const ho_array out = ho_flatten_term(sum, &sum->out, &dims);
    ho_convert(out.format, stored, HO_F64, sums, count);
    ho_scatter(&out, start, stored, count);
    return 0;
}

bool ho_cpu_weighted_sum(ho_weighted_sum *sum, bool (*interrupted)(void)) {
    const int64_t elements = ho_count(sum->out.ndim, sum->out.shape);
    const double each = 2 + 0.5 * (double)sum->count;
    const ho_work work = {sum_task, sum, ho_ceil_div(elements, BLOCK), each * (double)elements,
                          interrupted};
    return !(ho_parallel(&work) & HO_INTERRUPTED);
}
