#include "loops/function_table.h"

#include <stdlib.h>

#include "core/formats.h"
#include "runtime/dispatch.h"
#include "runtime/platform.h"

enum { SIGN = 0x8000, MAGNITUDE = 0x7fff, INFINITE = 0x7f80, MIN_NORMAL = 0x80 };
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

#define POLYNOMIAL_ROW(name, ...) {#name, {__VA_ARGS__}},
static const struct {
    const char *name;
    ho_domain domain;
} polynomials[] = {HO_POLYNOMIALS(POLYNOMIAL_ROW)};

/* Whether a polynomial gives the table's results, which have no flags, for the arguments from
 * `first` to `last`. */
static bool agrees_on(const ho_function_table *table, int which, int first, int last) {
    uint16_t x[HO_POLYNOMIAL_GROUP], y[HO_POLYNOMIAL_GROUP];
    unsigned differences = 0;
    for (; first <= last && !differences; first += HO_POLYNOMIAL_GROUP) {
        for (int i = 0; i < HO_POLYNOMIAL_GROUP; i++) {
            x[i] = (uint16_t)ho_min(first + i, last);
        }
        if (!ho_cpu()->polynomials[which](x, y, HO_POLYNOMIAL_GROUP)) {
            return false;
        }
        for (int i = 0; i < HO_POLYNOMIAL_GROUP; i++) {
            differences |= (unsigned)(y[i] ^ table->results[x[i]]) | table->flags[x[i]];
        }
    }
    return !differences;
}

/* A polynomial is known by its results alone, so it cannot change any. */
static int find_polynomial(const ho_function_table *table) {
    for (int which = 0; which < HO_POLYNOMIAL_COUNT; which++) {
        const ho_domain domain = polynomials[which].domain;
        if (agrees_on(table, which, domain.most, domain.most) &&
            agrees_on(table, which, domain.least, domain.most) &&
            (!domain.symmetric ||
             (agrees_on(table, which, 0, 0) && agrees_on(table, which, SIGN, SIGN) &&
              agrees_on(table, which, SIGN | domain.least, SIGN | domain.most)))) {
            return which;
        }
    }
    return -1;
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
    finish_flags(table);
    table->polynomial = find_polynomial(table);
    /* tanh divides, and its look-up has no flags to scan. On Skylake the look-up is faster. */
    table->polynomial_wins =
        table->polynomial == HO_POLYNOMIAL_tanh ? ho_cpu_is_amd() : table->polynomial >= 0;
    ho_fp_leave(saved);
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

/* Up to BLOCK values. `flags` are those that are known already. */
static unsigned look_up(const ho_function_table *table, const uint16_t *x, uint16_t *y,
                        int64_t count, unsigned flags) {
    if (count <= FEW) {
        for (int64_t i = 0; i < count; i++) {
            const uint16_t argument = ((const volatile uint16_t *)x)[i];
            y[i] = table->results[argument];
            flags |= table->flags[argument];
        }
        return flags;
    }
    uint16_t kept[BLOCK];
    if (x == y) {
        x = memcpy(kept, x, (size_t)count * sizeof *x);
    }
    ho_cpu()->look_up((const char *)table + offsetof(ho_function_table, results), x, y, count);
    if (flags != table->all_flags &&
        may_have_flags(table, x, y, count, table->all_flags & ~flags)) {
        for (int64_t i = 0; i < count; i++) {
            flags |= table->flags[((const volatile uint16_t *)x)[i]];
        }
    }
    return flags;
}

/* With fewer lanes, looking up is about as fast or faster. */
static bool uses_polynomial(const ho_function_table *table) {
    return table->polynomial_wins && ho_cpu()->lanes >= 16;
}

float ho_table_nanoseconds(const ho_function_table *table) {
    return uses_polynomial(table) ? 0.2f : 0.4f;
}

const char *ho_table_polynomial(const ho_function_table *table) {
    return table->polynomial < 0 ? NULL : polynomials[table->polynomial].name;
}

unsigned ho_table_kernel(char *const *data, int64_t count, const void *context) {
    const ho_function_table *table = context;
    const uint16_t *x = (const uint16_t *)data[0];
    uint16_t *y = (uint16_t *)data[1];
    const bool computes = count >= 2 * HO_POLYNOMIAL_GROUP && uses_polynomial(table);
    const ho_fp_state saved = computes ? ho_fp_enter() : 0;
    unsigned flags = 0;
    for (int64_t start = 0, part; start < count; start += part) {
        const int64_t done =
            computes ? ho_cpu()->polynomials[table->polynomial](x + start, y + start, count - start)
                     : 0;
        start += done;
        /* An unusual value that comes soon after another is likely to have more company. */
        part = ho_min(done > BLOCK / 4 ? HO_POLYNOMIAL_GROUP : BLOCK, count - start);
        flags = look_up(table, x + start, y + start, part, flags);
    }
    if (computes) {
        ho_fp_leave(saved);
    }
    return flags;
}
