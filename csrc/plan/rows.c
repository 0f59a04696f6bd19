#include "plan/rows.h"

enum { MASK_BLOCK = 1024 };

void ho_plan_rows(ho_row_plan *plan, ho_row_rule rule, const ho_array arrays[HO_ROW_OPERANDS],
                  int axis) {
    const ho_array *x = &arrays[HO_ROW_X];
    plan->rule = rule;
    plan->length = x->shape[axis];
    plan->dims.ndim = x->ndim;
    memcpy(plan->dims.shape, x->shape, (size_t)x->ndim * sizeof *x->shape);
    plan->dims.shape[axis] = 1;
    plan->rows = ho_count(x->ndim, plan->dims.shape);
    for (int k = 0; k < HO_ROW_OPERANDS; k++) {
        ho_broadcast_strides(&arrays[k], x->ndim, plan->dims.strides[k]);
        plan->steps[k] = plan->dims.strides[k][axis];
    }
    ho_simplify(&plan->dims, (1 << HO_ROW_OPERANDS) - 1, true);
    for (int k = 0; k < HO_ROW_OPERANDS; k++) {
        const ho_array *array = &arrays[k];
        plan->starts[k] = ho_view(array, &plan->dims, k);
        plan->along[k] = (ho_array){array->data, array->format, array->swapped,
                                    1,           &plan->length, &plan->steps[k]};
    }
    const int64_t across = ho_abs(plan->dims.strides[HO_ROW_X][plan->dims.ndim - 1]);
    plan->by_columns = across != 0 && across < ho_abs(plan->steps[HO_ROW_X]);
}

void ho_load_rows(const ho_row_plan *plan, const ho_tile *tile) {
    const ho_array *mask = &plan->starts[HO_ROW_MASK];
    const ho_format format = plan->starts[HO_ROW_X].format;
    ho_load_tile(tile, &plan->starts[HO_ROW_X], &plan->along[HO_ROW_X]);
    for (int64_t i = 0; mask->format != HO_ABSENT && i < ho_tile_lines(*tile); i++) {
        const ho_line line = ho_tile_line(tile, mask, &plan->along[HO_ROW_MASK], i);
        for (int64_t done = 0; done < line.count; done += MASK_BLOCK) {
            const int64_t count = ho_min(MASK_BLOCK, line.count - done);
            uint8_t shown[MASK_BLOCK];
            ho_gather(shown, &line.array, line.start + done, count);
            ho_hide(format, tile->buffer + (i * tile->pitch + done) * ho_format_size(format), shown,
                    count);
        }
    }
}

void ho_store_rows(const ho_row_plan *plan, const ho_tile *tile) {
    ho_store_tile(tile, &plan->starts[HO_ROW_OUT], &plan->along[HO_ROW_OUT]);
}
