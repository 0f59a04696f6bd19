#include "ops/function_table.h"

#include <stdlib.h>

#include "core/formats.h"
#include "runtime/platform.h"

enum { MAGNITUDE = 0x7fff, INFINITE = 0x7f80 };

uint16_t ho_bf16_from_f64_flagged(double value, unsigned *flags) {
    const uint32_t wide = ho_f32_bits(ho_f32_round_to_odd(value));
    const uint16_t bits = ho_bf16_from_f32(ho_f32_from_bits(wide));
    if ((bits & MAGNITUDE) == INFINITE && (wide & 0x7fffffff) != 0x7f800000) {
        *flags |= HO_FP_OVERFLOW;
    } else if ((wide & 0x7f800000) == 0 && (wide & 0xffff) != 0) {
        *flags |= HO_FP_UNDERFLOW;
    }
    return bits;
}

static uint32_t make_entry(uint32_t argument, double value) {
    unsigned flags = isnan(value) && (argument & MAGNITUDE) <= INFINITE  ? HO_FP_INVALID
                     : isinf(value) && (argument & MAGNITUDE) < INFINITE ? HO_FP_DIVIDE
                                                                         : 0;
    const uint16_t bits = ho_bf16_from_f64_flagged(value, &flags);
    return flags << 16 | bits;
}

/* A run of infinities is float64 overflowing, not a run of poles. */
static void mark_overflows(ho_function_table *table) {
    for (uint32_t i = 0; i < HO_TABLE_ENTRIES; i++) {
        uint32_t *const entry = &table->entries[i];
        if (*entry >> 16 == HO_FP_DIVIDE && (i & MAGNITUDE) != 0 &&
            ((uint16_t)entry[-1] == (uint16_t)*entry || (uint16_t)entry[1] == (uint16_t)*entry)) {
            *entry = HO_FP_OVERFLOW << 16 | (uint16_t)*entry;
        }
    }
}

static ho_function_table *build(double (*formula)(double), const double *values) {
    ho_function_table *table = malloc(sizeof *table);
    if (!table) {
        return NULL;
    }
    const ho_fp_state saved = ho_fp_enter();
    for (uint32_t i = 0; i < HO_TABLE_ENTRIES; i++) {
        table->entries[i] =
            make_entry(i, formula ? formula(ho_bf16_to_f32((uint16_t)i)) : values[i]);
    }
    ho_fp_leave(saved);
    mark_overflows(table);
    return table;
}

ho_function_table *ho_table_from_formula(double (*formula)(double)) { return build(formula, NULL); }
ho_function_table *ho_table_from_values(const double *values) { return build(NULL, values); }

/* Plain loads: a vector gather is no faster, and on some processors far slower. The arguments are
 * volatile so that the compiler does not imitate one, at half the speed. */
unsigned ho_table_kernel(char *const *data, int64_t count, const void *table) {
    const uint32_t *entries = ((const ho_function_table *)table)->entries;
    const volatile uint16_t *x = (const uint16_t *)data[0];
    uint16_t *y = (uint16_t *)data[1];
    uint32_t seen = 0;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        HO_UNROLL
        for (int j = 0; j < 8; j += 2) {
            const uint32_t first = entries[x[i + j]], second = entries[x[i + j + 1]];
            /* Memory operations are the limit, so two results share a store. */
            const uint16_t pair[] = {(uint16_t)first, (uint16_t)second};
            memcpy(y + i + j, pair, sizeof pair);
            seen |= first | second;
        }
    }
    for (; i < count; i++) {
        const uint32_t entry = entries[x[i]];
        y[i] = (uint16_t)entry;
        seen |= entry;
    }
    return seen >> 16;
}
