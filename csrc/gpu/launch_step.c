/* Optimizer steps on the GPU: one launch for all the parameters that share a kernel. */
#include "gpu/geometry.h"
#include "gpu/launch.h"

static int dense_kernel(ho_step_form form) {
    ho_kernel_key key = {HO_COMMON_STEP, {form.rule, form.stochastic}};
    for (int slot = 0; slot < HO_SLOTS; slot++) {
        key.traits[2 + slot] = form.formats[slot];
    }
    const int index = ho_find_kernel(key);
    return index < 0 ? ho_find_kernel((ho_kernel_key){.family = HO_DENSE_STEP}) : index;
}

void ho_load_step(ho_gpu_call *call, ho_step_form form) { ho_gpu_load(call, dense_kernel(form)); }

/* Plans the job's walk, and returns its kernel. */
static int plan_step(ho_walk *walk, const ho_step_job *job) {
    ho_walk_plan(walk, job->arrays, HO_SLOTS, job->form.stochastic ? HO_INDEXED : HO_ANY_ORDER);
    return ho_has_packs(walk, walk->present)
               ? dense_kernel(job->form)
               : ho_find_kernel((ho_kernel_key){.family = HO_STRIDED_STEP});
}

static bool is_strided(int index) { return ho_kernel_rows[index].key.family == HO_STRIDED_STEP; }

static int thread_elements(int index, const ho_step_form *form) {
    if (ho_kernel_rows[index].key.family == HO_COMMON_STEP) {
        return ho_pack_length(form->formats, HO_SLOTS);
    }
    return is_strided(index) ? HO_STRIDED_ELEMENTS : HO_ANY_PACK;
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
            ho_ceil_div(job->count, (int64_t)thread_elements(index, &job->form) * HO_BLOCK_THREADS);
        if (is_strided(index)) {
            item->axes = (const ho_step_axis *)(on_device + axes_at);
            item->ndim = walk.dims.ndim;
            ho_write_axes(table + axes_at, &walk.dims, HO_SLOTS, walk.present, true);
            axes_at += (size_t)item->ndim * sizeof(ho_step_axis);
        }
    }
}

/* Loads the kernels and gives each its range of the table. Returns the table's bytes. */
static size_t plan_groups(ho_gpu_call *call, const ho_step_job *jobs, int64_t count,
                          step_group *groups) {
    size_t bytes = (size_t)count * sizeof(ho_step_item);
    for (int64_t i = 0; i < count; i++) {
        ho_walk walk;
        const int index = plan_step(&walk, &jobs[i]);
        bytes += is_strided(index) ? (size_t)walk.dims.ndim * sizeof(ho_step_axis) : 0;
        groups[index].kernel = ho_gpu_load(call, index);
        for (int later = index + 1; later < HO_STEP_KERNEL_COUNT; later++) {
            groups[later].first++;
        }
    }
    return bytes;
}

/* With no table given, it opens one. All that can run out of memory comes before the first launch.
 */
static void queue(ho_gpu_call *call, void *stream, const ho_step_job *jobs, int64_t count,
                  const ho_table *given) {
    step_group groups[HO_STEP_KERNEL_COUNT] = {{0}};
    const size_t bytes = plan_groups(call, jobs, count, groups);
    /* A single item goes with the launch. */
    ho_step_item only;
    const bool by_value = bytes == sizeof only;
    const ho_table table = by_value ? (ho_table){(char *)&only, NULL}
                           : given  ? *given
                                    : ho_open_table(call, bytes);
    if (!call->failed) {
        fill_table(table.host, table.device, jobs, count, groups);
        if (!by_value) {
            HO_CU(call, cuMemcpyHtoDAsync, table.device, table.host, bytes, stream);
        }
        for (const step_group *group = groups; group < groups + HO_STEP_KERNEL_COUNT; group++) {
            if (group->count > 0) {
                ho_step_launch p = {by_value ? NULL : (ho_step_item *)table.device + group->first,
                                    (int)group->count, *(ho_step_item *)table.host};
                ho_gpu_launch(call, group->kernel, group->blocks, stream, &p, sizeof p);
            }
        }
    }
    if (!given) {
        ho_close_table(call, table);
    }
}

void ho_queue_steps(ho_gpu_call *call, void *stream, const ho_step_job *jobs, int64_t count,
                    ho_table table) {
    queue(call, stream, jobs, count, &table);
}

void ho_gpu_steps(ho_gpu_call *call, const ho_step_job *jobs, int64_t count) {
    queue(call, HO_GPU_STREAM, jobs, count, NULL);
}
