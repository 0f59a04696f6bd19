#include "loops/running_totals.h"

#include <fenv.h>
#include <stdlib.h>

#include "core/formats.h"
#include "runtime/dispatch.h"
#include "runtime/platform.h"

#define LOG2E 1.442695040888963407360

static inline double add(double total, double x) { return total + x; }
static double subtract(double total, double x) { return total - x; }
static double multiply(double total, double x) { return total * x; }
static double divide(double total, double x) { return total / x; }

static double log_add(double a, double b, double log_base) {
    const double gap = a == b ? 0 : fabs(a - b);
    return (isgreater(a, b) ? a : b) +
           (isgreater(gap, 700) ? 0 : log1p(exp(-gap * log_base)) / log_base);
}
static double logaddexp(double total, double x) { return log_add(total, x, 1); }
static double logaddexp2(double total, double x) { return log_add(total, x, 1 / LOG2E); }

static const ho_reducer reducers[] = {
    {"add", .widens = true, .reorderable = true, .identity = 0, .step = add},
    {"multiply", .widens = true, .reorderable = true, .identity = 1, .step = multiply},
    {"logaddexp", .widens = true, .reorderable = true, .identity = -INFINITY, .step = logaddexp},
    {"logaddexp2", .widens = true, .reorderable = true, .identity = -INFINITY, .step = logaddexp2},
    {"hypot", .reorderable = true, .identity = 0, .step = hypot},
    {"subtract", .identity = NAN, .step = subtract},
    {"divide", .identity = NAN, .step = divide},
    {"maximum", .reorderable = true, .identity = NAN},
    {"minimum", .reorderable = true, .identity = NAN, .smallest = true},
    {"fmax", .reorderable = true, .identity = NAN, .skips_nan = true},
    {"fmin", .reorderable = true, .identity = NAN, .smallest = true, .skips_nan = true},
};

const ho_reducer *ho_find_reducer(const char *name) {
    for (size_t i = 0; i < HO_COUNT_OF(reducers); i++) {
        if (strcmp(reducers[i].name, name) == 0) {
            return &reducers[i];
        }
    }
    return NULL;
}

HO_INLINE uint16_t bits_at(const char *x, int64_t offset) {
    return *(const uint16_t *)(x + offset);
}
HO_INLINE float value_at(const char *x, int64_t offset) {
    return ho_bf16_to_f32(bits_at(x, offset));
}

/* Extrema, as the largest of ranks: integers in the order of the values, or in the opposite order,
 * with NaN at the end where it wins or loses. */

HO_INLINE int16_t flip_negative(uint16_t bits) {
    return (int16_t)(bits ^ (((int16_t)bits >> 15) & 0x7fff));
}

typedef struct {
    uint16_t sign;
    int16_t nan;
} ranking;

HO_INLINE ranking ranking_of(const ho_reducer *reducer) {
    return (ranking){reducer->smallest ? 0x8000 : 0, reducer->skips_nan ? INT16_MIN : INT16_MAX};
}

HO_INLINE int16_t better_rank(ranking order, int16_t best, uint16_t bits) {
    const int16_t number = flip_negative(bits ^ order.sign);
    const int16_t rank = (int16_t)(bits & 0x7fff) > 0x7f80 ? order.nan : number;
    return rank > best ? rank : best;
}

HO_INLINE uint16_t bits_of_rank(ranking order, int16_t rank) {
    return rank == order.nan ? 0x7fc0 : (uint16_t)flip_negative((uint16_t)rank) ^ order.sign;
}

HO_INLINE void reduce_extremum(ranking order, char *out, const char *x, int64_t stride,
                               int64_t count) {
    int16_t best = better_rank(order, INT16_MIN, bits_at(out, 0));
    for (int64_t i = 0; i < count; i++) {
        best = better_rank(order, best, bits_at(x, i * stride));
    }
    *(uint16_t *)out = bits_of_rank(order, best);
}

/* Running values: a hash table of pages, each of which shadows PAGE_BYTES of the output. */

enum { PAGE_BYTES = 2048 };

struct ho_totals_page {
    uintptr_t number;
    float *values; /* NULL in a free slot. */
};

static struct ho_totals_page *find_slot(const ho_totals *totals, uintptr_t number) {
    size_t i = (size_t)(number * 0x9e3779b97f4a7c15u >> 32) & (totals->capacity - 1);
    while (totals->pages[i].values && totals->pages[i].number != number) {
        i = (i + 1) & (totals->capacity - 1);
    }
    return &totals->pages[i];
}

static bool grow(ho_totals *totals) {
    ho_totals larger = {.capacity = totals->capacity ? 2 * totals->capacity : 8,
                        .used = totals->used};
    if (!(larger.pages = calloc(larger.capacity, sizeof *larger.pages))) {
        return false;
    }
    for (size_t i = 0; i < totals->capacity; i++) {
        if (totals->pages[i].values) {
            *find_slot(&larger, totals->pages[i].number) = totals->pages[i];
        }
    }
    free(totals->pages);
    *totals = larger;
    return true;
}

/* NULL if there is no memory. */
HO_COLD float *find_page(ho_totals *totals, const char *out) {
    if (2 * totals->used >= totals->capacity && !grow(totals)) {
        return NULL;
    }
    struct ho_totals_page *page = find_slot(totals, (uintptr_t)out / PAGE_BYTES);
    if (!page->values) {
        if (!(page->values = calloc(PAGE_BYTES / 2, sizeof(float)))) {
            return NULL;
        }
        page->number = (uintptr_t)out / PAGE_BYTES;
        totals->used++;
    }
    totals->last_number = page->number;
    return totals->last_values = page->values;
}

HO_INLINE float *find_total(ho_totals *totals, const char *out) {
    const bool same = totals->last_values && totals->last_number == (uintptr_t)out / PAGE_BYTES;
    float *values = same ? totals->last_values : find_page(totals, out);
    return values ? values + (uintptr_t)out % PAGE_BYTES / 2 : NULL;
}

void ho_totals_clear(ho_totals *totals) {
    for (size_t i = 0; i < totals->capacity; i++) {
        free(totals->pages[i].values);
    }
    free(totals->pages);
    *totals = (ho_totals){0};
}

/* A total that does not round to the output is not that element's: NumPy has written there. */
HO_INLINE float resume(float total, uint16_t rounded) {
    const uint32_t mine = ho_bf16_from_f32(total) == rounded ? UINT32_MAX : 0;
    return ho_f32_from_bits((ho_f32_bits(total) & mine) | ((uint32_t)rounded << 16 & ~mine));
}

/* Set beside HO_FP_* flags if a total is subnormal, zero, infinite or NaN. */
enum { UNUSUAL = 1 << 8 };

/* Returns UNUSUAL, and whether the rounding overflowed. */
HO_INLINE unsigned store_total(char *out, float total) {
    const uint32_t magnitude = ho_f32_bits(total) & 0x7fffffff;
    *(uint16_t *)out = ho_bf16_from_f32(total);
    return (magnitude - 0x7f7f8000 < 0x8000 ? HO_FP_OVERFLOW : 0) |
           (magnitude - 0x800000 >= 0x7f000000 ? UNUSUAL : 0);
}

HO_INLINE double sum(const char *x, int64_t stride, int64_t count) {
    enum { WAYS = 8 };
    double sums[WAYS] = {-0.0, -0.0, -0.0, -0.0, -0.0, -0.0, -0.0, -0.0}, total = -0.0;
    int64_t i = 0;
    for (; i + WAYS <= count; i += WAYS) {
        for (int j = 0; j < WAYS; j++) {
            sums[j] += value_at(x, (i + j) * stride);
        }
    }
    for (int j = 0; i > 0 && j < WAYS; j++) {
        total += sums[j];
    }
    for (; i < count; i++) {
        total += value_at(x, i * stride);
    }
    return total;
}

static unsigned reduce_to_one(const ho_reducer *reducer, float *total, char *out, const char *x,
                              int64_t stride, int64_t count) {
    double value = resume(*total, bits_at(out, 0));
    if (reducer->step == add) {
        value += stride == 2 ? sum(x, 2, count) : sum(x, stride, count);
    } else {
        for (int64_t i = 0; i < count; i++) {
            value = reducer->step(value, value_at(x, i * stride));
        }
    }
    *total = (float)value;
    return store_total(out, *total);
}

HO_INLINE unsigned reduce_to_row(double (*step)(double, double), float *restrict totals, char *out,
                                 int64_t out_stride, const char *x, int64_t x_stride,
                                 int64_t count) {
    unsigned flags = 0;
    for (int64_t i = 0; i < count; i++) {
        float *const total = &totals[i * (out_stride / 2)];
        const float start = resume(*total, bits_at(out, i * out_stride)),
                    next = value_at(x, i * x_stride);
        *total = step == add ? start + next : (float)step(start, next);
        flags |= store_total(out + i * out_stride, *total);
    }
    return flags;
}

static unsigned reduce_by_pages(const ho_reducer *reducer, ho_totals *totals, char *out,
                                int64_t out_stride, const char *x, int64_t x_stride,
                                int64_t count) {
    unsigned flags = 0;
    for (int64_t done = 0, size; done < count; done += size) {
        char *const to = out + done * out_stride;
        const char *const from = x + done * x_stride;
        float *const total = find_total(totals, to);
        if (!total) {
            return HO_REDUCER_NO_MEMORY;
        }
        if (out_stride == 0) {
            return reduce_to_one(reducer, total, out, x, x_stride, count);
        }
        const int64_t offset = (int64_t)((uintptr_t)to % PAGE_BYTES);
        const int64_t room = out_stride > 0 ? PAGE_BYTES - 1 - offset : offset;
        size = ho_min(count - done, (out_stride == 2 ? room / 2 : room / ho_abs(out_stride)) + 1);
        if (reducer->step == add && out_stride == 2 && x_stride == 2) {
            const int64_t i = size < 8 ? 0 : ho_cpu()->add_to_totals(total, to, from, size);
            flags |= reduce_to_row(add, total + i, to + 2 * i, 2, from + 2 * i, 2, size - i);
        } else {
            flags |= reduce_to_row(reducer->step, total, to, out_stride, from, x_stride, size);
        }
    }
    return flags;
}

/* The steps are plain floating-point operations, so the processor's flags are the right ones.
 * Reading them is slow, and needless while every total is ordinary. */
static unsigned leave_with_flags(ho_fp_state saved, unsigned flags) {
    const int raised = flags & UNUSUAL ? fetestexcept(FE_ALL_EXCEPT) : 0;
    ho_fp_leave(saved);
    return (flags & ~(unsigned)UNUSUAL) | (raised & FE_DIVBYZERO ? HO_FP_DIVIDE : 0) |
           (raised & FE_OVERFLOW ? HO_FP_OVERFLOW : 0) |
           (raised & FE_UNDERFLOW ? HO_FP_UNDERFLOW : 0) |
           (raised & FE_INVALID ? HO_FP_INVALID : 0);
}

unsigned ho_reducer_reduce(const ho_reducer *reducer, ho_totals *totals, char *out,
                           int64_t out_stride, const char *x, int64_t x_stride, int64_t count) {
    if (reducer->step) {
        const ho_fp_state saved = ho_fp_enter();
        return leave_with_flags(
            saved, reduce_by_pages(reducer, totals, out, out_stride, x, x_stride, count));
    }
    /* The compiler vectorises the loop whose stride it knows. */
    if (x_stride == 2) {
        reduce_extremum(ranking_of(reducer), out, x, 2, count);
    } else {
        reduce_extremum(ranking_of(reducer), out, x, x_stride, count);
    }
    return 0;
}

unsigned ho_reducer_accumulate(const ho_reducer *reducer, char *out, int64_t out_stride,
                               const char *x, int64_t x_stride, int64_t count) {
    if (!reducer->step) {
        const ranking order = ranking_of(reducer);
        int16_t best = better_rank(order, INT16_MIN, bits_at(out, 0));
        for (int64_t i = 0; i < count; i++) {
            best = better_rank(order, best, bits_at(x, i * x_stride));
            *(uint16_t *)(out + (i + 1) * out_stride) = bits_of_rank(order, best);
        }
        return 0;
    }
    const ho_fp_state saved = ho_fp_enter();
    unsigned flags = 0;
    double total = value_at(out, 0);
    for (int64_t i = 0; i < count; i++) {
        const double next = value_at(x, i * x_stride);
        total = reducer->step == add ? total + next : reducer->step(total, next);
        flags |= store_total(out + (i + 1) * out_stride, (float)total);
    }
    return leave_with_flags(saved, flags);
}
