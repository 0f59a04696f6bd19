#include "loops/function_table.h"

#include <stdlib.h>

#include "core/formats.h"
#include "runtime/dispatch.h"
#include "runtime/platform.h"

enum { MAGNITUDE = 0x7fff, INFINITE = 0x7f80, MIN_NORMAL = 0x80 };
enum { FEW = 32, BLOCK = 1024 };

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

static void set_entry(ho_function_table *table, uint32_t argument, double value) {
    unsigned flags = isnan(value) && (argument & MAGNITUDE) <= INFINITE  ? HO_FP_INVALID
                     : isinf(value) && (argument & MAGNITUDE) < INFINITE ? HO_FP_DIVIDE
                                                                         : 0;
    table->results[argument] = ho_bf16_from_f64_flagged(value, &flags);
    table->flags[argument] = (uint8_t)flags;
}

/* A run of infinities is float64 overflowing, not a run of poles. */
static void finish_flags(ho_function_table *table) {
    table->all_flags = table->special_flags = 0;
    for (uint32_t i = 0; i < HO_TABLE_ENTRIES; i++) {
        const uint16_t *result = &table->results[i];
        if (table->flags[i] == HO_FP_DIVIDE && (i & MAGNITUDE) != 0 &&
            (result[-1] == *result || result[1] == *result)) {
            table->flags[i] = HO_FP_OVERFLOW;
        }
        table->all_flags |= table->flags[i];
        table->special_flags |=
            (i & MAGNITUDE) == 0 || (i & MAGNITUDE) >= INFINITE ? table->flags[i] : 0;
    }
}

static ho_function_table *build(double (*formula)(double), const double *values) {
    ho_function_table *table = malloc(sizeof *table);
    if (!table) {
        return NULL;
    }
    const ho_fp_state saved = ho_fp_enter();
    for (uint32_t i = 0; i < HO_TABLE_ENTRIES; i++) {
        set_entry(table, i, formula ? formula(ho_bf16_to_f32((uint16_t)i)) : values[i]);
    }
    ho_fp_leave(saved);
    finish_flags(table);
    return table;
}

ho_function_table *ho_table_from_formula(double (*formula)(double)) { return build(formula, NULL); }
ho_function_table *ho_table_from_values(const double *values) { return build(NULL, values); }

/* Only a result that is tiny can have underflowed, and only one that is not finite can have another
 * flag. */
static bool may_have_flags(const ho_function_table *table, const uint16_t *x, const uint16_t *y,
                           int64_t count, unsigned wanted) {
    return ho_cpu()->any_extreme(y, wanted & table->special_flags ? NULL : x, count,
                                 wanted & HO_FP_UNDERFLOW ? MIN_NORMAL : -1);
}

unsigned ho_table_kernel(char *const *data, int64_t count, const void *context) {
    const ho_function_table *table = context;
    unsigned flags = 0;
    if (count <= FEW) {
        for (int64_t i = 0; i < count; i++) {
            const uint16_t x = ((const volatile uint16_t *)data[0])[i];
            ((uint16_t *)data[1])[i] = table->results[x];
            flags |= table->flags[x];
        }
        return flags;
    }
    uint16_t kept[BLOCK];
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t part = ho_min(BLOCK, count - start);
        const uint16_t *x = (const uint16_t *)data[0] + start;
        uint16_t *y = (uint16_t *)data[1] + start;
        if (x == y) {
            x = memcpy(kept, x, (size_t)part * sizeof *x);
        }
        ho_cpu()->look_up((const char *)table + offsetof(ho_function_table, results), x, y, part);
        if (flags != table->all_flags &&
            may_have_flags(table, x, y, part, table->all_flags & ~flags)) {
            for (int64_t i = 0; i < part; i++) {
                flags |= table->flags[((const volatile uint16_t *)x)[i]];
            }
        }
    }
    return flags;
}
