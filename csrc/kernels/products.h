/* The two loops of a matrix-vector product. Every target adds in the same order. */
#ifndef HALFOPS_KERNELS_PRODUCTS_H
#define HALFOPS_KERNELS_PRODUCTS_H

#include "kernels/ufunc/pair_arithmetic.h"
#include "kernels/table.h"

/* A dot product has DOT_SUMS running sums, each of which takes a pair of elements at a step.
 * Several rows go together, to share the vector and to keep several streams coming from memory. */
enum {
    DOT_SUMS = 16,
    DOT_STEP = 2 * DOT_SUMS,
    DOT_VECTORS = DOT_SUMS / HO_LANES,
    PRODUCT_ROWS = 4
};

/* The formats of the matrix and of the vector, which is bfloat16 only if both are. */
typedef struct {
    ho_format matrix, vector;
} product_form;

HO_INLINE const char *element_at(ho_format format, const char *x, int64_t i) {
    return x + i * ho_format_size(format);
}

HO_INLINE float element_of(ho_format format, const char *x, int64_t i) {
    return ho_load_as_f32(format, element_at(format, x, i));
}

HO_INLINE void dot_step(product_form form, vf sums[DOT_VECTORS], const char *row,
                        const char *vector) {
    HO_UNROLL
    for (int64_t v = 0; v < DOT_VECTORS; v++) {
        if (form.vector == HO_BF16) {
            const vu a = vu_load(row + v * sizeof(vu)), b = vu_load(vector + v * sizeof(vu));
            sums[v] = vf_fma(pair_odd(a), pair_odd(b), vf_fma(pair_even(a), pair_even(b), sums[v]));
            continue;
        }
        HO_UNROLL
        for (int64_t i = v * HO_LANES; i < DOT_STEP; i += DOT_SUMS) {
            sums[v] = vf_fma(vf_load_as(form.matrix, element_at(form.matrix, row, i)),
                             vf_load(element_at(HO_F32, vector, i)), sums[v]);
        }
    }
}

HO_INLINE float dot_total(vf sums[DOT_VECTORS]) {
    HO_UNROLL
    for (int distance = DOT_SUMS / 2; distance > 0; distance /= 2) {
        HO_UNROLL
        for (int v = 0; v < distance / HO_LANES; v++) {
            sums[v] = vf_add(sums[v], sums[v + distance / HO_LANES]);
        }
        if (distance < HO_LANES) {
            sums[0] = vf_add(sums[0], vf_from_bits(vu_move_down(vf_bits(sums[0]), distance)));
        }
    }
    return ho_f32_from_bits(vu_first(vf_bits(sums[0])));
}

/* The rows, and their totals, are `apart` from each other. */
HO_INLINE void dot_block(product_form form, int rows, int64_t apart, const char *matrix,
                         int64_t stride, const char *vector, int64_t length, double *totals) {
    stride *= apart;
    vf sums[PRODUCT_ROWS][DOT_VECTORS];
    HO_UNROLL
    for (int i = 0; i < rows * DOT_VECTORS; i++) {
        sums[i / DOT_VECTORS][i % DOT_VECTORS] = vf_set(0);
    }
    int64_t k = 0;
    for (; k + DOT_STEP <= length; k += DOT_STEP) {
        HO_UNROLL
        for (int r = 0; r < rows; r++) {
            dot_step(form, sums[r], element_at(form.matrix, matrix + r * stride, k),
                     element_at(form.vector, vector, k));
        }
    }
    HO_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r * apart] += dot_total(sums[r]);
    }
    for (; k < length; k++) {
        const double weight = element_of(form.vector, vector, k);
        HO_UNROLL
        for (int r = 0; r < rows; r++) {
            totals[r * apart] += weight * element_of(form.matrix, matrix + r * stride, k);
        }
    }
}

HO_INLINE void dot_some_rows(product_form form, int rows, int64_t apart, const char *matrix,
                             int64_t stride, const char *vector, int64_t length, double *totals) {
    for (int64_t k = 0; k < length; k += HO_DEPTH_BLOCK) {
        dot_block(form, rows, apart, element_at(form.matrix, matrix, k), stride,
                  element_at(form.vector, vector, k), ho_min(HO_DEPTH_BLOCK, length - k), totals);
    }
}

HO_INLINE void dot_rows(product_form form, const char *matrix, int64_t stride, int64_t rows,
                        const char *vector, int64_t length, double *totals) {
    /* Each stream runs through consecutive rows, so the processor's prefetcher keeps up with it. */
    const int64_t apart = rows / PRODUCT_ROWS;
    for (int64_t r = 0; r < apart; r++) {
        dot_some_rows(form, PRODUCT_ROWS, apart, matrix + r * stride, stride, vector, length,
                      totals + r);
    }
    for (int64_t r = apart * PRODUCT_ROWS; r < rows; r++) {
        dot_some_rows(form, 1, 1, matrix + r * stride, stride, vector, length, totals + r);
    }
}

HO_INLINE void add_some_rows(product_form form, int rows, const char *matrix, int64_t stride,
                             const char *weights, int64_t length, float *sums) {
    float scale[2 * PRODUCT_ROWS];
    HO_UNROLL
    for (int r = 0; r < rows; r++) {
        scale[r] = element_of(form.vector, weights, r);
    }
    int64_t i = 0;
    for (; i + HO_LANES <= length; i += HO_LANES) {
        vf sum = vf_load(sums + i);
        HO_UNROLL
        for (int r = 0; r < rows; r++) {
            const char *from = element_at(form.matrix, matrix + r * stride, i);
            sum = vf_fma(vf_load_as(form.matrix, from), vf_set(scale[r]), sum);
        }
        vf_store(sums + i, sum);
    }
    for (; i < length; i++) {
        for (int r = 0; r < rows; r++) {
            sums[i] = fmaf(element_of(form.matrix, matrix + r * stride, i), scale[r], sums[i]);
        }
    }
}

HO_INLINE void add_rows(product_form form, const char *matrix, int64_t stride, int64_t rows,
                        const char *weights, int64_t length, float *sums) {
    int64_t r = 0;
    for (; r + 2 * PRODUCT_ROWS <= rows; r += 2 * PRODUCT_ROWS) {
        add_some_rows(form, 2 * PRODUCT_ROWS, matrix + r * stride, stride,
                      element_at(form.vector, weights, r), length, sums);
    }
    for (; r < rows; r++) {
        add_some_rows(form, 1, matrix + r * stride, stride, element_at(form.vector, weights, r),
                      length, sums);
    }
}

#define VECTOR_KERNEL(loop, VECTOR, MATRIX, Sum)                                                   \
    static void loop##_##MATRIX##_##VECTOR(const char *matrix, int64_t stride, int64_t rows,       \
                                           const char *vector, int64_t length, Sum sums[]) {       \
        loop((product_form){HO_##MATRIX, HO_##VECTOR}, matrix, stride, rows, vector, length,       \
             sums);                                                                                \
    }
#define VECTOR_KERNELS(VECTOR, MATRIX, ...)                                                        \
    VECTOR_KERNEL(dot_rows, VECTOR, MATRIX, double) VECTOR_KERNEL(add_rows, VECTOR, MATRIX, float)
VECTOR_KERNELS(BF16, BF16, )
HO_WIDE_FORMATS(VECTOR_KERNELS, F32)
#define VECTOR_TABLE_ROW(VECTOR, MATRIX, ...)                                                      \
    {dot_rows_##MATRIX##_##VECTOR, add_rows_##MATRIX##_##VECTOR},

#endif
