#include "cpu/product.h"

#include "cpu/product_direct.h"
#include "cpu/product_packed.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

static double terms_of(const ho_product *p) {
    return (double)p->stack * (double)p->rows * (double)p->depth * (double)p->columns;
}

/* Up to so many columns, reading the matrix once for each beats packing it. This decides the bits,
 * so it must not depend on the target. */
static bool is_direct(const ho_product *p) {
    const int64_t side = ho_min(p->rows, p->columns), other = ho_max(p->rows, p->columns);
    const int64_t skinny = p->depth < 32 ? 1 : p->depth < 512 || other >= 256 ? 4 : 8;
    return side <= skinny || terms_of(p) < 8192;
}

/* The BLAS has kernels for tiny matrices and for short rows, and uses the vector and matrix units
 * that the narrow targets do not. */
static bool suits_blas(const ho_product *p) {
    if (ho_cpu()->packed.lanes < 8) {
        return p->depth < 512 || ho_min(p->rows, p->columns) > 8;
    }
    const bool by_rows = ho_abs(p->out.column_stride) <= ho_abs(p->out.row_stride);
    const bool tiny = p->stack >= 32 && terms_of(p) < 0x1p14 * (double)p->stack;
    const bool short_rows = (by_rows ? p->columns : p->rows) < 16 && p->depth < 64 &&
                            ho_max(p->rows, p->columns) >= 256;
    return tiny || short_rows;
}

/* Matrices that follow one another, and meet the same `b`, are one tall matrix. */
static ho_product joined(const ho_product *p) {
    ho_product tall = *p;
    if (p->stack > 1 && p->rows > 1 && p->b.stack_stride == 0 &&
        p->a.stack_stride == p->rows * p->a.row_stride &&
        p->out.stack_stride == p->rows * p->out.row_stride) {
        tall.rows *= p->stack;
        tall.stack = 1;
    }
    return tall;
}

ho_product_notes ho_product_run(const ho_product *product, const ho_blas *blas,
                                bool (*interrupted)(void)) {
    const ho_product p = joined(product);
    if (is_direct(&p)) {
        return ho_product_direct(product, interrupted);
    }
    return suits_blas(&p) ? ho_product_by_tiles(&p, blas, interrupted)
                          : ho_product_packed(&p, interrupted);
}

static ho_matrices stack_at(const ho_product_plan *plan, int operand, int64_t index) {
    const ho_array *array = &plan->arrays[operand];
    ho_array outer = *array;
    outer.ndim -= 3;
    const int64_t *strides = array->strides + outer.ndim;
    return (ho_matrices){array->data + (outer.ndim ? ho_offset(&outer, index) : 0),
                         strides[0],
                         strides[1],
                         strides[2],
                         array->format,
                         array->swapped};
}

ho_product_notes ho_cpu_product(const ho_product_plan *plan, const ho_blas *blas,
                                bool (*interrupted)(void)) {
    /* The pool asks only during a long stack. A call costs about CALL_TERMS. */
    enum { POLL_TERMS = 1 << 27, CALL_TERMS = 1 << 10 };
    ho_product_notes notes = 0;
    double unasked = 0;
    for (int64_t i = 0; i < plan->stacks && !(notes & (HO_INTERRUPTED | HO_PRODUCT_FAILED)); i++) {
        const ho_product p = {plan->stack,         plan->rows,           plan->depth,
                              plan->columns,       stack_at(plan, 0, i), stack_at(plan, 1, i),
                              stack_at(plan, 2, i)};
        if (interrupted && unasked > POLL_TERMS) {
            if (interrupted()) {
                return HO_INTERRUPTED;
            }
            unasked = 0;
        }
        notes |= ho_product_run(&p, blas, interrupted);
        unasked += terms_of(&p) + CALL_TERMS;
    }
    return notes;
}
