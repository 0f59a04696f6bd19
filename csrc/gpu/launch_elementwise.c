/* The choice of kernels for maps, weighted sums and optimizer steps on the GPU. */
#include "gpu/device.h"

#include <stdlib.h>

#include "plan/walk.h"

/* In each module the dense and the strided kernel for any formats come first. */
enum { DENSE, STRIDED, FIRST_COMMON };
#define MAP_NAME(name, ...) "ho_map_" #name,
#define STEP_NAME(name, ...) "ho_step_" #name,
static const char *const map_names[] = {"ho_map_dense", "ho_map_strided",
                                        HO_COMMON_MAPS(MAP_NAME) "ho_map_weighted_sum"};
static const char *const step_names[] = {"ho_step_dense", "ho_step_strided",
                                         HO_COMMON_STEPS(STEP_NAME)};
enum { STEP_KERNELS = HO_COUNT_OF(step_names), WEIGHTED_SUM = HO_COUNT_OF(map_names) - 1 };

/* Whether these operands can be read as packs. */
static bool has_packs(const ho_walk *walk, unsigned operands) {
    bool packs = !walk->permuted && (walk->dense & operands) == operands;
    for (int k = 0; operands >> k; k++) {
        const ho_array *array = &walk->arrays[k];
        packs = packs &&
                (!(operands >> k & 1) || (array->format != HO_F64 &&
                                          ho_is_multiple((uintptr_t)array->data, HO_VECTOR_BYTES)));
    }
    return packs;
}

/* The strides of a dimension for `operands` operands, and then the index's. */
static void copy_strides(const ho_walk *walk, int d, int operands, int64_t *strides) {
    for (int k = 0; k < operands; k++) {
        strides[k] = walk->present >> k & 1 ? walk->dims.strides[k][d] : 0;
    }
    strides[operands] = walk->dims.strides[HO_INDEX_STRIDES][d];
}

/* The elements that a thread of a kernel takes at a time. Packs are vectors of the widest format.
 */
static int thread_elements(int kernel, const ho_format *formats, int count) {
    bool wide = kernel == DENSE;
    for (int k = 0; k < count; k++) {
        wide = wide || formats[k] == HO_F32;
    }
    return kernel == STRIDED ? HO_STRIDED_ELEMENTS : wide ? 4 : 8;
}

static int dense_map_kernel(const ho_map *map) {
#define MAP_ROW(name, kind, out, a, b) {kind, {out, a, b}},
    static const struct {
        ho_map_kind kind;
        ho_format formats[HO_MAP_OPERANDS];
    } common[] = {HO_COMMON_MAPS(MAP_ROW)};
    for (size_t i = 0; i < HO_COUNT_OF(common); i++) {
        if (map->kind == common[i].kind &&
            !memcmp(map->formats, common[i].formats, sizeof map->formats)) {
            return FIRST_COMMON + (int)i;
        }
    }
    return DENSE;
}

void ho_queue_map(ho_gpu_call *call, void *stream, const ho_map *map, const ho_array *arrays,
                  uint32_t first_index) {
    ho_walk walk;
    ho_walk_plan(&walk, arrays, HO_MAP_OPERANDS, ho_map_is_random(map) ? HO_INDEXED : HO_ANY_ORDER);
    ho_strided_map_launch p;
    p.dense = (ho_map_launch){
        *map, {arrays[0].data, arrays[1].data, arrays[2].data}, walk.count, first_index};
    const int index =
        has_packs(&walk, walk.present & ~ho_map_constants(map)) ? dense_map_kernel(map) : STRIDED;
    const int each = thread_elements(index, map->formats, HO_MAP_OPERANDS) *
                     (index == STRIDED ? 1 : HO_MAP_PACKS);
    p.ndim = walk.dims.ndim;
    for (int d = 0; d < p.ndim; d++) {
        p.axes[d].length = walk.dims.shape[d];
        copy_strides(&walk, d, HO_MAP_OPERANDS, p.axes[d].strides);
    }
    ho_gpu_launch(call, ho_gpu_load(call, HO_MODULE_MAP, map_names, index),
                  ho_ceil_div(walk.count, (int64_t)each * HO_BLOCK_THREADS), stream, &p,
                  index == STRIDED ? sizeof p : sizeof p.dense);
}

void ho_gpu_map(ho_gpu_call *call, const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS]) {
    ho_queue_map(call, HO_GPU_STREAM, map, arrays, 0);
}

void ho_gpu_weighted_sum(ho_gpu_call *call, const ho_weighted_sum *sum) {
    /* The table has an item for each array, and then room for the axes of each. */
    const size_t arrays = (size_t)sum->count + 1, most_axes = (size_t)ho_max(sum->out.ndim, 1);
    const size_t bytes = arrays * (sizeof(ho_term_item) + most_axes * sizeof(ho_term_axis));
    ho_term_item *on_host = calloc(bytes, 1),
                 *on_device = ho_gpu_scratch(call, (int64_t)bytes, HO_GPU_STREAM);
    if (!on_host) {
        ho_gpu_fail(call, true, "out of memory on the host");
    }
    for (size_t k = 0; on_host && on_device && k < arrays; k++) {
        const ho_term term = k + 1 < arrays ? sum->terms[k] : (ho_term){sum->out, 0};
        ho_dims dims;
        const ho_array flat = ho_flatten_term(sum, &term.array, &dims);
        ho_term_axis *axes = (ho_term_axis *)(on_host + arrays) + k * most_axes;
        for (int d = 0; d < flat.ndim; d++) {
            axes[d] = (ho_term_axis){flat.shape[d], {flat.strides[d]}};
        }
        on_host[k] = (ho_term_item){flat.data, (ho_term_axis *)(on_device + arrays) + k * most_axes,
                                    term.weight, flat.format, flat.ndim};
    }
    ho_weighted_sum_launch p = {on_device, sum->count, ho_count(sum->out.ndim, sum->out.shape)};
    HO_CU(call, cuMemcpyHtoDAsync, on_device, on_host, bytes, HO_GPU_STREAM);
    ho_gpu_launch(call, ho_gpu_load(call, HO_MODULE_MAP, map_names, WEIGHTED_SUM),
                  ho_ceil_div(p.count, (int64_t)HO_STRIDED_ELEMENTS * HO_BLOCK_THREADS),
                  HO_GPU_STREAM, &p, sizeof p);
    free(on_host);
    ho_gpu_free_scratch(call, on_device, HO_GPU_STREAM);
}

static int dense_step_kernel(ho_step_form form) {
#define STEP_ROW(name, ...) HO_STEP_FORM(__VA_ARGS__),
    const ho_step_form common[] = {HO_COMMON_STEPS(STEP_ROW)};
    for (size_t i = 0; i < HO_COUNT_OF(common); i++) {
        if (ho_same_step_form(form, common[i])) {
            return FIRST_COMMON + (int)i;
        }
    }
    return DENSE;
}

void ho_load_step(ho_gpu_call *call, ho_step_form form) {
    ho_gpu_load(call, HO_MODULE_STEP, step_names, dense_step_kernel(form));
}

/* Plans the job's walk, and returns its kernel. */
static int plan_step(ho_walk *walk, const ho_step_job *job) {
    ho_walk_plan(walk, job->arrays, HO_SLOTS, job->form.stochastic ? HO_INDEXED : HO_ANY_ORDER);
    return has_packs(walk, walk->present) ? dense_step_kernel(job->form) : STRIDED;
}

/* The parameters of one launch: a range of the table's items. */
typedef struct {
    int64_t first, count, blocks;
    ho_gpu_kernel kernel;
} step_group;

/* Writes the items, grouped by kernel, and after them the strided ones' axes. */
static void fill_table(char *table, const char *on_device, const ho_step_job *jobs, int64_t count,
                       step_group *groups) {
    size_t axes_at = (size_t)count * sizeof(ho_step_item);
    for (const ho_step_job *job = jobs; job < jobs + count; job++) {
        ho_walk walk;
        const int index = plan_step(&walk, job);
        step_group *group = &groups[index];
        ho_step_item *item = (ho_step_item *)table + group->first + group->count++;
        *item = (ho_step_item){.count = job->count,
                               .scalars = job->scalars,
                               .form = job->form,
                               .first_block = (uint32_t)group->blocks,
                               .first_index = job->first_index};
        for (int slot = 0; slot < HO_SLOTS; slot++) {
            item->data[slot] = job->arrays[slot].data;
        }
        group->blocks +=
            ho_ceil_div(job->count, (int64_t)thread_elements(index, job->form.formats, HO_SLOTS) *
                                        HO_BLOCK_THREADS);
        if (index == STRIDED) {
            item->axes = (const ho_step_axis *)(on_device + axes_at);
            for (; item->ndim < walk.dims.ndim; item->ndim++, axes_at += sizeof(ho_step_axis)) {
                ho_step_axis *axis = (ho_step_axis *)(table + axes_at);
                axis->length = walk.dims.shape[item->ndim];
                copy_strides(&walk, item->ndim, HO_SLOTS, axis->strides);
            }
        }
    }
}

/* All that can run out of memory comes before the first launch. */
void ho_queue_steps(ho_gpu_call *call, void *stream, const ho_step_job *jobs, int64_t count,
                    void *table) {
    step_group groups[STEP_KERNELS] = {{0}};
    size_t bytes = (size_t)count * sizeof(ho_step_item);
    for (int64_t i = 0; i < count; i++) {
        ho_walk walk;
        const int index = plan_step(&walk, &jobs[i]);
        bytes += index == STRIDED ? (size_t)walk.dims.ndim * sizeof(ho_step_axis) : 0;
        groups[index].kernel = ho_gpu_load(call, HO_MODULE_STEP, step_names, index);
        for (int later = index + 1; later < STEP_KERNELS; later++) {
            groups[later].first++;
        }
    }
    const bool by_value = bytes == sizeof(ho_step_item);
    void *scratch = by_value || table ? NULL : ho_gpu_scratch(call, (int64_t)bytes, stream);
    char *on_device = scratch ? scratch : table, *on_host = malloc(bytes);
    if (!on_host) {
        ho_gpu_fail(call, true, "out of memory on the host");
    } else if (!call->failed) {
        fill_table(on_host, on_device, jobs, count, groups);
        /* The driver has copied pageable memory by the time it returns. */
        if (!by_value) {
            HO_CU(call, cuMemcpyHtoDAsync, on_device, on_host, bytes, stream);
        }
        for (const step_group *group = groups; group < groups + STEP_KERNELS; group++) {
            if (group->count > 0) {
                /* NOLINTNEXTLINE(*NullPointerArithm): without a table, the call has failed. */
                ho_step_launch p = {by_value ? NULL : (ho_step_item *)on_device + group->first,
                                    (int)group->count, *(ho_step_item *)on_host};
                ho_gpu_launch(call, group->kernel, group->blocks, stream, &p, sizeof p);
            }
        }
    }
    free(on_host);
    ho_gpu_free_scratch(call, scratch, stream);
}

void ho_gpu_steps(ho_gpu_call *call, const ho_step_job *jobs, int64_t count) {
    ho_queue_steps(call, HO_GPU_STREAM, jobs, count, NULL);
}
