#include "ops/weighted_sum.h"

#include "runtime/dispatch.h"
#include "runtime/pool.h"

enum { BLOCK = 2048 };

typedef struct {
    const ho_array *out;
    const ho_term *terms;
    int64_t term_count, count;
} sum_job;

/* The same elements in the same order, in as few dimensions as possible. */
static ho_array flattened(const ho_array *array, ho_dims *dims) {
    dims->ndim = array->ndim;
    for (int d = 0; d < array->ndim; d++) {
        dims->shape[d] = array->shape[d];
        dims->strides[0][d] = array->strides[d];
    }
    ho_simplify(dims, 1, false);
    return ho_view(array, dims, 0);
}

static unsigned sum_task(void *context, int64_t task) {
    const sum_job *job = context;
    const int64_t start = task * BLOCK, count = ho_min(BLOCK, job->count - start);
    const int64_t padded = ho_round_up(count, HO_BLOCK_GRAIN);
    double sums[BLOCK], stored[BLOCK];
    float wide[BLOCK];
    ho_dims dims;
    memset(stored, 0, (size_t)padded * sizeof(float));
    for (int64_t k = 0; k < job->term_count; k++) {
        const ho_array term = flattened(&job->terms[k].array, &dims);
        const double weight = job->terms[k].weight;
        ho_gather(stored, &term, start, count);
        ho_cpu()->rounded_cast(
            &(ho_cast){.from = term.format, .to = HO_F32},
            &(ho_block){.data = {(char *)wide, (char *)stored}, .count = padded});
        for (int64_t i = 0; i < padded; i++) {
            sums[i] = k ? sums[i] + weight * wide[i] : weight * wide[i];
        }
    }
    const ho_array out = flattened(job->out, &dims);
    ho_cpu()->rounded_cast(&(ho_cast){.from = HO_F64, .to = out.format},
                           &(ho_block){.data = {(char *)stored, (char *)sums}, .count = padded});
    ho_scatter(&out, start, stored, count);
    return 0;
}

void ho_weighted_sum(const ho_array *out, const ho_term *terms, int64_t count) {
    sum_job job = {out, terms, count, ho_count(out->ndim, out->shape)};
    const double each = 2 + 0.5 * (double)count;
    ho_parallel(
        &(ho_work){sum_task, &job, ho_ceil_div(job.count, BLOCK), each * (double)job.count, NULL});
}
