/* The plan of a row function along an axis. */
#ifndef HALFOPS_PLAN_ROWS_H
#define HALFOPS_PLAN_ROWS_H

#include "core/rows.h"
#include "plan/copy.h"

/* Operand k as rows, in the sense of ho_box. Points into itself: do not copy. */
typedef struct {
    ho_row_rule rule;
    /* The mask's format is HO_ABSENT if there is none. */
    ho_array starts[HO_ROW_OPERANDS], along[HO_ROW_OPERANDS];
    int64_t steps[HO_ROW_OPERANDS]; /* the strides of `along` */
    int64_t rows, length;
    /* Neighbouring rows lie closer together than neighbouring elements of one row. */
    bool by_columns;
    ho_dims dims;
} ho_row_plan;

/* The input is not empty. The output has its shape, and the mask broadcasts to that. */
void ho_plan_rows(ho_row_plan *plan, ho_row_rule rule, const ho_array arrays[HO_ROW_OPERANDS],
                  int axis);

/* Loads a tile of the input, with -inf in masked places. */
void ho_load_rows(const ho_row_plan *plan, const ho_tile *tile);
/* Stores a tile to the output, and may change the buffer. */
void ho_store_rows(const ho_row_plan *plan, const ho_tile *tile);

HO_INLINE void ho_hide_sized(char *restrict values, const uint8_t *restrict shown, int64_t count,
                             uint32_t hidden, size_t size) {
    for (int64_t i = 0; i < count; i++) {
        if (size == 2) {
            ((uint16_t *)values)[i] = shown[i] ? ((uint16_t *)values)[i] : (uint16_t)hidden;
        } else {
            ((uint32_t *)values)[i] = shown[i] ? ((uint32_t *)values)[i] : hidden;
        }
    }
}

/* Puts -inf wherever `shown` is 0. The values are aligned. */
HO_INLINE void ho_hide(ho_format format, char *values, const uint8_t *shown, int64_t count) {
    const uint32_t hidden = ho_sign_bit(format) | ho_infinity_bits(format);
    if (ho_format_size(format) == 2) {
        ho_hide_sized(values, shown, count, hidden, 2);
    } else {
        ho_hide_sized(values, shown, count, hidden, 4);
    }
}

#endif
