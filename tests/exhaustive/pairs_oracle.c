/* A fast first opinion for pairs.py, in float64 and with no code from halfops. A function
 * expect_<name> gives the bits of the results for one `a` and every `b` from `first` on. */
#include <math.h>
#include <stdint.h>
#include <string.h>

/* UNDECIDED equals no result, so pairs.py takes that pair to mpmath. */
enum { VALUES = 1 << 16, QUIET_NAN = 0x7fc0, UNDECIDED = 0x7fff };

static const double PI = 3.14159265358979323846, LN2 = 0.693147180559945309417;

typedef union {
    float value;
    uint32_t bits;
} single;

typedef union {
    double value;
    uint64_t bits;
} wide;

static inline double value_of(uint32_t bits) { return (single){.bits = bits << 16}.value; }

/* Adding 2^52 units in the last place makes the processor round there. */
static inline uint32_t rounded(double x) {
    const double size = fabs(x) > 0x1p128 ? 0x1p128 : fabs(x);
    const wide normal = {size < 0x1p-126 ? 0x1p-126 : size};
    const double shifter = (wide){.bits = normal.bits >> 52 << 52}.value * 0x1p45;
    const single result = {(float)copysign(size + shifter - shifter, x)};
    return x != x ? QUIET_NAN : result.bits >> 16;
}

static inline uint32_t within(double x, double error) {
    return rounded(x - error) == rounded(x + error) ? rounded(x) : UNDECIDED;
}

static inline uint32_t roughly(double x) { return within(x, fabs(x) * 0x1p-42); }
static inline int ordinary(double x) { return isfinite(x) && x != 0; }

static inline uint32_t log_of_sum(double a, double b, double log_base) {
    const double larger = a > b ? a : b, gap = fabs(a - b);
    if (isnan(a) || isnan(b)) {
        return QUIET_NAN;
    }
    if (isinf(larger) || gap > 200) {
        return rounded(larger + 0.0);
    }
    const double correction = log1p(exp(-gap * log_base)) / log_base;
    return within(larger + correction, (correction + fabs(larger)) * 0x1p-42);
}

static inline uint32_t power(double a, double b, double log2_a) {
    if (!ordinary(a) || !ordinary(b)) {
        return rounded(pow(a, b));
    }
    if (a < 0 && b != floor(b)) {
        return QUIET_NAN;
    }
    const double sign = a < 0 && b / 2 != floor(b / 2) ? -1 : 1, exponent = b * log2_a;
    if (fabs(exponent) < 0x1p-12 || fabs(exponent) > 200) {
        return rounded(sign * (exponent > 1 ? INFINITY : exponent < -1 ? 0 : 1));
    }
    return roughly(sign * exp2(exponent));
}

static inline uint32_t hypotenuse(double a, double b) {
    const double length = sqrt(a * a + b * b);
    return isinf(a) | isinf(b) ? rounded(INFINITY) : roughly(length);
}

static inline uint32_t angle(double a, double b) {
    if (!ordinary(a) || !ordinary(b)) {
        return rounded(atan2(a, b));
    }
    if (fabs(a) < fabs(b) * 0x1p-25) {
        return b > 0 ? roughly(a / b) : rounded(copysign(PI, a));
    }
    return fabs(b) < fabs(a) * 0x1p-25 ? rounded(copysign(PI / 2, a)) : roughly(atan2(a, b));
}

/* 2^i modulo j. */
static uint8_t residues[256][256];

__attribute__((constructor)) static void fill_residues(void) {
    for (int j = 1; j < 256; j++) {
        for (int i = 0; i < 256; i++) {
            residues[i][j] = (uint8_t)((i ? 2 * residues[i - 1][j] : 1) % j);
        }
    }
}

/* A value is its significand times 2^(scale - 134). */
static inline uint32_t scale_of(uint32_t bits) { return bits & 0x7f80 ? bits >> 7 & 0xff : 1; }
static inline uint32_t significand_of(uint32_t bits) {
    return (bits & 0x7f) | (bits & 0x7f80 ? 0x80 : 0);
}

static inline double truncated_rest(uint32_t i, uint32_t j) {
    const double a = value_of(i), b = value_of(j);
    if (!ordinary(a) || !ordinary(b)) {
        return fmod(a, b);
    }
    if (fabs(a) < fabs(b)) {
        return a;
    }
    const uint32_t divisor = significand_of(j);
    const uint32_t rest =
        significand_of(i) * residues[scale_of(i) - scale_of(j)][divisor] % divisor;
    return copysign(rest * (b / divisor), a);
}

static inline double floored_rest(uint32_t i, uint32_t j) {
    const double rest = truncated_rest(i, j), b = value_of(j);
    return rest * b < 0 ? rest + b : copysign(rest, b);
}

/* A quotient that is not an integer is at least 2^-8 from one, and 2^-17 of itself from a tie. */
static inline double floored_quotient(double a, double b) {
    const double just_below_zero = isinf(b) && a * b < 0 ? -1 : floor(a / b);
    return isinf(a) && b != 0 ? NAN : just_below_zero;
}

static inline double larger_of(double a, double b) {
    return a == 0 && b == 0 ? a + b : a > b || a != a ? a : b;
}

static inline double larger_number(double a, double b) {
    return a != a ? b : b != b ? a : larger_of(a, b);
}

static inline uint32_t next_after(uint32_t i, double a, double b) {
    if (a != a || b != b || a == b) {
        return rounded(a != a ? a : b);
    }
    return a == 0 ? rounded(copysign(0x1p-133, b)) : (a < b) == (a > 0) ? i + 1 : i - 1;
}

#define EXPECT(name, expression)                                                                   \
    void expect_##name(uint32_t i, uint32_t first, uint16_t *results) {                            \
        const double a = value_of(i), log2_a = log2(fabs(a));                                      \
        for (int j = (int)first; j < VALUES; j++) {                                                \
            const double b = value_of(j);                                                          \
            results[j] = (uint16_t)(expression);                                                   \
            (void)b, (void)log2_a;                                                                 \
        }                                                                                          \
    }

EXPECT(add, rounded(a + b))
EXPECT(subtract, rounded(a - b))
EXPECT(multiply, rounded((a) * (b)))
EXPECT(divide, rounded(a / b))
EXPECT(logaddexp, log_of_sum(a, b, 1))
EXPECT(logaddexp2, log_of_sum(a, b, LN2))
EXPECT(power, power(a, b, log2_a))
EXPECT(hypot, hypotenuse(a, b))
EXPECT(arctan2, angle(a, b))
EXPECT(fmod, rounded(truncated_rest(i, j)))
EXPECT(remainder, rounded(floored_rest(i, j)))
EXPECT(floor_divide, rounded(floored_quotient(a, b)))
EXPECT(maximum, rounded(larger_of(a, b)))
EXPECT(minimum, rounded(-larger_of(-a, -b)))
EXPECT(fmax, rounded(larger_number(a, b)))
EXPECT(fmin, rounded(-larger_number(-a, -b)))
EXPECT(copysign, rounded(j >> 15 ? -fabs(a) : fabs(a)))
EXPECT(heaviside, rounded(a == 0 ? b : a < 0 ? 0 : a > 0 ? 1 : a))
EXPECT(nextafter, next_after(i, a, b))
EXPECT(equal, a == b)
EXPECT(not_equal, a != b)
EXPECT(less, a < b)
EXPECT(less_equal, a <= b)
EXPECT(greater, a > b)
EXPECT(greater_equal, a >= b)
EXPECT(logical_and, a != 0 && b != 0)
EXPECT(logical_or, a != 0 || b != 0)
EXPECT(logical_xor, (a != 0) != (b != 0))

static inline int differs(const uint16_t *expected, const void *actual, int size, int j) {
    const uint16_t bits = size == 1 ? ((const uint8_t *)actual)[j] : ((const uint16_t *)actual)[j];
    return ((bits & 0x7fff) > 0x7f80 ? QUIET_NAN : bits) != expected[j];
}

/* Lists each `b` from `first` on whose result is not the expected one, and returns how many. */
int find_suspects(const uint16_t *expected, const void *actual, int size, int first,
                  uint16_t *suspects) {
    int count = 0;
    for (int j = first; j < VALUES; j++) {
        count += differs(expected, actual, size, j);
    }
    for (int j = first, found = 0; found < count; j++) {
        if (differs(expected, actual, size, j)) {
            suspects[found++] = (uint16_t)j;
        }
    }
    return count;
}
