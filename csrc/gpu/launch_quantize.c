/* The choice of teams and segments for block scaling on the GPU. */
#include "gpu/geometry.h"
#include "gpu/launch.h"

/* Octets for each thread, under which a block is not worth cutting into segments. */
enum { LEAST_SEGMENT = 16 };

void ho_describe_quantize(ho_quantize_launch *p, const ho_quantize_plan *plan, const ho_grid *grid,
                          const ho_array arrays[HO_QUANTIZED_PARTS]) {
    *p = (ho_quantize_launch){.how = plan->how, .grid = *grid, .factor = plan->factor};
    for (int k = 0; k < HO_QUANTIZED_PARTS; k++) {
        const ho_array *array = &arrays[k];
        ho_quantize_item *item = &p->parts[k];
        const ho_format coded = k == HO_CODES ? plan->how.element : array->format;
        item->data = array->data;
        item->format = array->format;
        item->narrow = ho_is_narrow(coded) ? ho_narrow_of(coded) : item->narrow;
        item->dense = ho_is_dense(array);
        item->ndim = array->ndim;
        for (int d = 0; d < array->ndim; d++) {
            item->axes[d] = (ho_term_axis){array->shape[d], {array->strides[d]}};
        }
    }
}

/* Sets the teams, and the segments that a single pass would have. */
static ho_gpu_kernel choose_teams(ho_gpu_call *call, ho_quantize_launch *p) {
    const ho_gpu_kernel kernel =
        ho_gpu_load(call, ho_find_kernel((ho_kernel_key){.family = HO_QUANTIZE_KERNEL}));
    p->octets = ho_ceil_div(p->grid.last.block, HO_OCTET);
    const int64_t octets = p->octets * p->grid.height;
    p->team_bits = ho_team_bits(octets);
    p->segments = (unsigned)ho_max(1, ho_min(kernel.capacity / ho_grid_blocks(&p->grid),
                                             octets / HO_BLOCK_THREADS / LEAST_SEGMENT));
    return kernel;
}

void ho_queue_quantize(ho_gpu_call *call, void *stream, ho_quantize_launch *p,
                       ho_quantize_passes passes) {
    const ho_gpu_kernel kernel = choose_teams(call, p);
    p->passes = passes;
    p->segments = passes == HO_MEASURE_AND_ENCODE ? 1 : p->segments;
    const int64_t tiles = ho_ceil_div(ho_grid_blocks(&p->grid), HO_BLOCK_THREADS >> p->team_bits);
    ho_gpu_launch(call, kernel, tiles * p->segments, stream, p, sizeof *p);
}

void ho_queue_dequantize(ho_gpu_call *call, void *stream, ho_quantize_launch *p) {
    p->octets = ho_ceil_div(p->grid.last.length, HO_OCTET);
    ho_gpu_launch(
        call, ho_gpu_load(call, ho_find_kernel((ho_kernel_key){.family = HO_DEQUANTIZE_KERNEL})),
        ho_ceil_div(p->grid.rows * p->octets, HO_BLOCK_THREADS), stream, p, sizeof *p);
}

void ho_gpu_quantize(ho_gpu_call *call, const ho_quantize_plan *plan) {
    ho_quantize_launch p;
    ho_describe_quantize(&p, plan, &plan->grid, plan->arrays);
    choose_teams(call, &p);
    if (p.segments == 1 && !plan->global) {
        ho_queue_quantize(call, HO_GPU_STREAM, &p, HO_MEASURE_AND_ENCODE);
        return;
    }
    /* Maxima that start from zero: of the whole array, or of each of a few large blocks. */
    const size_t bytes = (size_t)(plan->global ? 1 : ho_grid_blocks(&p.grid)) * sizeof *p.maxima;
    const ho_table table = ho_open_table(call, bytes);
    HO_CU(call, cuMemcpyHtoDAsync, table.device, table.host, bytes, HO_GPU_STREAM);
    p.maxima = (uint32_t *)table.device;
    p.finite_only = plan->global;
    p.grid = plan->global ? ho_whole_grid(ho_grid_elements(&plan->grid)) : plan->grid;
    ho_queue_quantize(call, HO_GPU_STREAM, &p, HO_MEASURE);
    p.finite_only = false;
    p.grid = plan->grid;
    p.global = (float *)plan->global;
    p.global_maximum = plan->global ? p.maxima : NULL;
    ho_queue_quantize(call, HO_GPU_STREAM, &p, plan->global ? HO_MEASURE_AND_ENCODE : HO_ENCODE);
    ho_close_table(call, table);
}

void ho_gpu_dequantize(ho_gpu_call *call, const ho_quantize_plan *plan) {
    ho_quantize_launch p;
    ho_describe_quantize(&p, plan, &plan->grid, plan->arrays);
    p.global = (float *)plan->global;
    ho_queue_dequantize(call, HO_GPU_STREAM, &p);
}
