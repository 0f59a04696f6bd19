/* The choice of kernel, teams and segments for a reduction on the GPU. */
#include "gpu/device.h"

enum {
    PAIRS = HO_ACCUMULATIONS * HO_WIDE_COUNT,
    ROWS = 0,
    COLUMNS = PAIRS,
    SHORT = 2 * PAIRS,
    MERGES = 3 * PAIRS
};
#define ROWS_NAME(A, F) "ho_rows_" #A "_" #F,
#define COLUMNS_NAME(A, F) "ho_columns_" #A "_" #F,
#define SHORT_NAME(A, F) "ho_short_" #A "_" #F,
#define MERGE_NAME(A, unused) "ho_merge_" #A,
static const char *const names[] = {HO_EACH_REDUCTION(ROWS_NAME) HO_EACH_REDUCTION(
    COLUMNS_NAME) HO_EACH_REDUCTION(SHORT_NAME) HO_EACH_ACCUMULATION(MERGE_NAME, )};

_Static_assert(HO_COUNT_OF(names) <= HO_MAX_KERNELS, "a module has too many kernels");

enum { BLOCK_BITS = 8, WARP_BITS = 5 };
/* Batches that a thread should get before a merge across threads, or a second launch, pays. */
enum { BATCHES = 4 };

/* The bits of the least power of two that is at least `count`, up to `most`. */
static int bits_for(int64_t count, int most) {
    int bits = 0;
    while (bits < most && (int64_t)1 << bits < count) {
        bits++;
    }
    return bits;
}

/* Whether the innermost axis of `along` is contiguous and every run of it is whole, aligned units.
 */
static bool has_aligned_runs(const ho_array *along, const ho_array *other, int64_t unit_bytes) {
    const int inner = along->ndim - 1;
    uintptr_t bits =
        (uintptr_t)along->data | (uintptr_t)(along->shape[inner] * along->strides[inner]);
    for (int d = 0; d < inner; d++) {
        bits |= (uintptr_t)along->strides[d];
    }
    for (int d = 0; d < other->ndim; d++) {
        bits |= (uintptr_t)other->strides[d];
    }
    return along->strides[inner] == ho_format_size(along->format) &&
           ho_is_multiple(bits, unit_bytes);
}

static void describe(ho_reduce_launch *p, const ho_reduce_plan *plan) {
    p->how = plan->how;
    p->in = plan->kept.data;
    p->out = plan->out.data;
    p->outputs = plan->outputs;
    p->length = plan->length;
    p->kept = plan->kept.ndim;
    p->reduced = plan->length ? plan->reduced.ndim : 0;
    for (int d = 0; d < p->kept; d++) {
        p->axes[d] =
            (ho_reduce_axis){plan->kept.shape[d], {plan->kept.strides[d], plan->out.strides[d]}};
    }
    for (int d = 0; d < p->reduced; d++) {
        p->axes[p->kept + d] =
            (ho_reduce_axis){plan->reduced.shape[d], {plan->reduced.strides[d], 0}};
    }
    const int size = ho_format_size(plan->how.in);
    const bool one_run = plan->reduced.ndim == 1 && plan->reduced.strides[0] == size;
    p->by_columns = plan->by_columns;
    p->vectors = !p->by_columns && plan->length > HO_VECTOR_BYTES / size &&
                 (one_run || has_aligned_runs(&plan->reduced, &plan->kept, HO_VECTOR_BYTES));
}

int ho_choose_team(bool by_columns, int64_t lanes, int64_t batches, int64_t capacity) {
    const int one_batch_each = bits_for(batches, BLOCK_BITS);
    if (by_columns) {
        /* A warp reads along a row, unless the rows are too narrow for that. */
        const int most = BLOCK_BITS - bits_for(lanes, WARP_BITS);
        const int least = BLOCK_BITS - bits_for(lanes, BLOCK_BITS);
        return (int)ho_max(least, ho_min(most, bits_for(batches / BATCHES, BLOCK_BITS)));
    }
    if (lanes < capacity * HO_BLOCK_THREADS >> one_batch_each) {
        return one_batch_each;
    }
    /* Up to a warp, sharing a row is what makes the loads coalesce. */
    return (int)ho_max(ho_min(one_batch_each, WARP_BITS), bits_for(batches / BATCHES, BLOCK_BITS));
}

/* A few tiles get as many segments as fill the device once. More tiles get enough for a last,
 * partly filled round to matter little. */
static int64_t choose_segments(int64_t tiles, int64_t batches_each, int64_t capacity) {
    const int64_t wanted =
        tiles * 8 <= capacity ? capacity / tiles : ho_ceil_div(4 * capacity, tiles);
    return ho_max(1, ho_min(wanted, batches_each / BATCHES));
}

void ho_queue_reduction(ho_gpu_call *call, void *stream, const ho_reduce_plan *plan,
                        ho_partial *partials) {
    ho_reduce_launch p;
    describe(&p, plan);
    const int size = ho_format_size(p.how.in);
    const bool wide = p.by_columns && has_aligned_runs(&plan->kept, &plan->reduced,
                                                       (int64_t)HO_COLUMN_WIDTH * size);
    const int pair = (int)p.how.in * HO_ACCUMULATIONS + (int)p.how.accumulation;
    p.partials = partials;
    if (!wide && p.reduced == 1 && p.length <= HO_SHORT_LENGTH) {
        ho_gpu_launch(call, ho_gpu_load(call, HO_MODULE_REDUCE, names, SHORT + pair),
                      ho_ceil_div(p.outputs, (int64_t)HO_SHORT_OUTPUTS * HO_BLOCK_THREADS), stream,
                      &p, sizeof p);
        return;
    }
    const ho_gpu_kernel kernel =
        ho_gpu_load(call, HO_MODULE_REDUCE, names, (wide ? COLUMNS : ROWS) + pair);

    const int64_t lanes = wide ? p.outputs / HO_COLUMN_WIDTH : p.outputs;
    const int batch = wide        ? HO_COLUMN_BATCH
                      : p.vectors ? HO_VECTOR_BATCH * HO_VECTOR_BYTES / size
                                  : HO_ELEMENT_BATCH;
    const int64_t batches = ho_ceil_div(p.length, batch);
    p.along_bits = ho_choose_team(p.by_columns, lanes, batches, kernel.capacity);
    const int64_t tiles = ho_ceil_div(lanes, HO_BLOCK_THREADS >> p.along_bits);
    p.tiles = (unsigned)tiles;
    p.segments = (unsigned)choose_segments(tiles, batches >> p.along_bits, kernel.capacity);
    if (p.segments == 1) {
        ho_gpu_launch(call, kernel, tiles, stream, &p, sizeof p);
        return;
    }

    const ho_gpu_kernel merge =
        ho_gpu_load(call, HO_MODULE_REDUCE, names, MERGES + (int)p.how.accumulation);
    ho_partial *scratch =
        ho_gpu_scratch(call, p.outputs * p.segments * (int64_t)sizeof *scratch, stream);
    p.partials = scratch;
    ho_gpu_launch(call, kernel, tiles * p.segments, stream, &p, sizeof p);
    p.in = (const char *)scratch;
    p.partials = partials;
    p.along_bits = bits_for(p.segments / BATCHES, BLOCK_BITS);
    ho_gpu_launch(call, merge, ho_ceil_div(p.outputs, HO_BLOCK_THREADS >> p.along_bits), stream, &p,
                  sizeof p);
    ho_gpu_free_scratch(call, scratch, stream);
}

void ho_gpu_reduce(ho_gpu_call *call, const ho_reduce_plan *plan) {
    ho_queue_reduction(call, HO_GPU_STREAM, plan, NULL);
}
