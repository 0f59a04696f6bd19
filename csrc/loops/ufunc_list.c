#include "loops/ufunc_list.h"

#include <float.h>

#include "core/classes.h"
#include "loops/function_table.h"
#include "runtime/dispatch.h"

#define PI 3.14159265358979323846

static int variant(const void *row) { return ((const ho_ufunc_row *)row)->variant; }

/* `at`, `where=` and short rows give a few elements at a time, not worth padding to a vector. */
static const ho_kernels *target_for(int64_t count) {
    return count <= 4 ? &ho_scalar_kernels : ho_cpu();
}

static unsigned pair_kernel(char *const *data, int64_t count, const void *row) {
    return target_for(count)->pairs[variant(row)](data, count);
}

static unsigned classify_kernel(char *const *data, int64_t count, const void *row) {
    ho_cpu()->classify[HO_BF16](data[0], data[1], count, (ho_class)variant(row));
    return 0;
}

/* The flags depend on the inputs. If the output replaces one, results wait in a block. */
static unsigned logaddexp_kernel(char *const *data, int64_t count, const void *row) {
    const ho_kernels *cpu = count == 1 ? &ho_scalar_kernels : ho_cpu();
    const ho_binary_kernel kernel = (variant(row) == 2 ? cpu->logaddexp2 : cpu->logaddexp)[HO_BF16];
    const bool in_place = data[2] == data[0] || data[2] == data[1];
    _Alignas(64) uint16_t results[1024];
    unsigned flags = 0;
    for (int64_t start = 0; start < count; start += (int64_t)HO_COUNT_OF(results)) {
        const int64_t size = ho_min(HO_COUNT_OF(results), count - start);
        char *const out = data[2] + 2 * start;
        char *const block[] = {data[0] + 2 * start, data[1] + 2 * start,
                               in_place ? (char *)results : out, out};
        kernel(block[0], block[1], block[2], size);
        if (in_place || cpu->any_extreme((const uint16_t *)out, NULL, size, 0x7f)) {
            flags |= cpu->finish_logaddexp(block, size);
        }
    }
    return flags;
}

static unsigned frexp_kernel(char *const *data, int64_t count, const void *row) {
    (void)row;
    const uint16_t *x = (const uint16_t *)data[0];
    uint16_t *fractions = (uint16_t *)data[1];
    int32_t *exponents = (int32_t *)data[2];
    for (int64_t i = 0; i < count; i++) {
        const uint16_t bits = x[i];
        const int field = bits >> 7 & 0xff;
        const bool unchanged = (bits & 0x7fff) == 0 || field == 0xff;
        /* A subnormal is an integer times 2^-133. */
        const uint32_t normal = field ? bits & 0x7fffu : ho_f32_bits((float)(bits & 0x7f)) >> 16;
        fractions[i] = unchanged ? bits : (uint16_t)((bits & 0x8000) | 0x3f00 | (normal & 0x7f));
        exponents[i] = unchanged ? 0 : (int32_t)(normal >> 7) - (field ? 126 : 126 + 133);
    }
    return 0;
}

static unsigned ldexp_kernel(char *const *data, int64_t count, const void *row) {
    const uint16_t *x = (const uint16_t *)data[0];
    uint16_t *y = (uint16_t *)data[2];
    const bool wide = ((const ho_ufunc_row *)row)->types[1] == 'q';
    unsigned flags = 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t given = wide ? ((const int64_t *)data[1])[i] : ((const int32_t *)data[1])[i];
        /* That much takes any value out of range, and stays within float64's. */
        const int64_t shift = ho_max(ho_min(given, 300), -300), field = x[i] >> 7 & 0xff;
        if (field > 0 && field < 0xff && field + shift > 0 && field + shift < 0xff) {
            y[i] = (uint16_t)(x[i] + shift * 0x80);
        } else {
            const double scale = ho_f64_from_bits((uint64_t)(1023 + shift) << 52);
            y[i] = ho_bf16_from_f64_flagged(ho_bf16_to_f32(x[i]) * scale, &flags);
        }
    }
    return flags;
}

/* Far out, these give a value beyond bfloat16 but within float64, so that the table sees underflow
 * and the C library does not take its slow path. */
static double bounded(double x) { return isfinite(x) && fabs(x) > 200 ? copysign(200, x) : x; }
static double bounded_exp(double x) { return exp(bounded(x)); }
static double bounded_exp2(double x) { return exp2(bounded(x)); }

static double to_radians(double x) { return x * (PI / 180); }
static double to_degrees(double x) { return x * (180 / PI); }

/* The step away from zero, as for float32. The last one, to 2^128, overflows. */
static double spacing(double x) {
    if (!isfinite(x)) {
        return NAN;
    }
    const double step =
        fabs(x) == 0x1.fep127 ? DBL_MAX : ldexp(1, ilogb(fmax(fabs(x), FLT_MIN)) - 7);
    return x < 0 ? -step : step;
}

#define FLOAT_ROW(name, types, ns) {#name, types, ns, pair_kernel, false, HO_PAIR_##name, NULL},
#define BIT_ROW(name, types, ns) {#name, types, ns, pair_kernel, true, HO_PAIR_##name, NULL},
#define TABLE_ROW(name, formula) {name, "y->y", 0.4f, ho_table_kernel, true, 0, formula}

const ho_ufunc_row ho_ufunc_rows[] = {
    {"isnan", "y->?", 0.05f, classify_kernel, true, HO_IS_NAN, NULL},
    {"isinf", "y->?", 0.05f, classify_kernel, true, HO_IS_INF, NULL},
    {"isfinite", "y->?", 0.05f, classify_kernel, true, HO_IS_FINITE, NULL},
    {"logaddexp", "yy->y", 1.2f, logaddexp_kernel, false, 0, NULL},
    {"logaddexp2", "yy->y", 1.2f, logaddexp_kernel, false, 2, NULL},
    {"frexp", "y->yi", 1, frexp_kernel, false, 0, NULL},
    {"ldexp", "yi->y", 1.5f, ldexp_kernel, false, 0, NULL},
    {"ldexp", "yq->y", 1.5f, ldexp_kernel, false, 0, NULL},
    TABLE_ROW("exp", bounded_exp),
    TABLE_ROW("exp2", bounded_exp2),
    TABLE_ROW("expm1", expm1),
    TABLE_ROW("log", log),
    TABLE_ROW("log2", log2),
    TABLE_ROW("log10", log10),
    TABLE_ROW("log1p", log1p),
    TABLE_ROW("cbrt", cbrt),
    TABLE_ROW("sin", sin),
    TABLE_ROW("cos", cos),
    TABLE_ROW("tan", tan),
    TABLE_ROW("arcsin", asin),
    TABLE_ROW("arccos", acos),
    TABLE_ROW("arctan", atan),
    TABLE_ROW("sinh", sinh),
    TABLE_ROW("cosh", cosh),
    TABLE_ROW("tanh", tanh),
    TABLE_ROW("arcsinh", asinh),
    TABLE_ROW("arccosh", acosh),
    TABLE_ROW("arctanh", atanh),
    TABLE_ROW("deg2rad", to_radians),
    TABLE_ROW("radians", to_radians),
    TABLE_ROW("rad2deg", to_degrees),
    TABLE_ROW("degrees", to_degrees),
    TABLE_ROW("rint", rint),
    TABLE_ROW("floor", floor),
    TABLE_ROW("ceil", ceil),
    TABLE_ROW("trunc", trunc),
    TABLE_ROW("spacing", spacing),
    HO_PAIR_FLOAT_FUNCTIONS(FLOAT_ROW) HO_PAIR_BIT_FUNCTIONS(BIT_ROW)};

const size_t ho_ufunc_row_count = HO_COUNT_OF(ho_ufunc_rows);
