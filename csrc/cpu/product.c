#include "cpu/product.h"

#include "runtime/dispatch.h"
#include "runtime/platform.h"
#include "runtime/pool.h"

enum { SAW_NAN = 1, SAW_INFINITY = 2, SAW_UNDERFLOW = 4 };

enum { MAX_ROW_BLOCK = 4096, DOT_ROW_BLOCK = 32 };
/* Shorter runs than these are not worth a vector kernel. */
enum { MIN_DOT_DEPTH = 32, MIN_VECTOR_RUN = 16 };

enum { TASK_TERMS = 1 << 16, STREAMED_TERMS = 1 << 18, DOT_GROUP = 1024 };

HO_INLINE float element(const char *x, int64_t offset) {
    return ho_bf16_to_f32(*(const uint16_t *)(x + offset));
}

/* Has no branch, so that the compiler can vectorise a loop over it. */
HO_INLINE ho_product_notes store_result(char *to, float value) {
    const int32_t magnitude = (int32_t)(ho_f32_bits(value) & 0x7fffffff);
    *(uint16_t *)to = ho_bf16_from_f32(value);
    return (magnitude > 0x7f800000 ? SAW_NAN : 0) | (magnitude >= 0x7f7f8000 ? SAW_INFINITY : 0) |
           (((magnitude < 0x800000) & ((magnitude & 0xffff) != 0)) ? SAW_UNDERFLOW : 0);
}

HO_INLINE ho_product_notes store_totals(char *restrict to, int64_t stride, const double *totals,
                                        int64_t count) {
    ho_product_notes notes = 0;
    for (int64_t i = 0; i < count; i++) {
        notes |= store_result(to + i * stride, (float)totals[i]);
    }
    return notes;
}

/* Each of these sets totals[i] to row i of `a` times the first column of `b`. */
typedef void (*method)(ho_matrices a, ho_matrices b, int64_t rows, int64_t depth, double *totals);

static inline void by_elements(ho_matrices a, ho_matrices b, int64_t rows, int64_t depth,
                               double *totals) {
    for (int64_t i = 0; i < rows; i++) {
        double total = 0;
        for (int64_t k = 0; k < depth; k++) {
            total += (double)element(a.data, i * a.row_stride + k * a.column_stride) *
                     element(b.data, k * b.row_stride);
        }
        totals[i] = total;
    }
}

static const char *contiguous(uint16_t *buffer, const char *x, int64_t stride, int64_t count) {
    if (stride == 2) {
        return x;
    }
    ho_cpu()->gather(buffer, x, stride, count, 2);
    return (const char *)buffer;
}

static void by_dots(ho_matrices a, ho_matrices b, int64_t rows, int64_t depth, double *totals) {
    uint16_t vector_buffer[HO_DEPTH_BLOCK], row_buffer[HO_DEPTH_BLOCK];
    const int64_t together = a.column_stride == 2 ? rows : 1;
    /* Without buffers, the limit is that the vector stays in the cache. */
    const int64_t most =
        a.column_stride == 2 && b.row_stride == 2 ? 16 * HO_DEPTH_BLOCK : HO_DEPTH_BLOCK;
    memset(totals, 0, (size_t)rows * sizeof *totals);
    for (int64_t k = 0; k < depth; k += most) {
        const int64_t length = ho_min(most, depth - k);
        const char *vector =
            contiguous(vector_buffer, b.data + k * b.row_stride, b.row_stride, length);
        for (int64_t i = 0; i < rows; i += together) {
            const char *row =
                contiguous(row_buffer, ho_matrices_from(a, 0, i, k).data, a.column_stride, length);
            ho_cpu()->dot_rows(row, a.row_stride, together, vector, length, totals + i);
        }
    }
}

static void by_columns(ho_matrices a, ho_matrices b, int64_t rows, int64_t depth, double *totals) {
    uint16_t weight_buffer[HO_DEPTH_BLOCK], column_buffer[MAX_ROW_BLOCK];
    _Alignas(64) float sums[MAX_ROW_BLOCK];
    memset(totals, 0, (size_t)rows * sizeof *totals);
    for (int64_t k = 0; k < depth; k += HO_DEPTH_BLOCK) {
        const int64_t length = ho_min(HO_DEPTH_BLOCK, depth - k);
        const int64_t together = a.row_stride == 2 ? length : 1;
        const char *weights =
            contiguous(weight_buffer, b.data + k * b.row_stride, b.row_stride, length);
        memset(sums, 0, (size_t)rows * sizeof *sums);
        for (int64_t j = 0; j < length; j += together) {
            const char *column = contiguous(column_buffer, ho_matrices_from(a, 0, 0, k + j).data,
                                            a.row_stride, rows);
            ho_cpu()->add_rows(column, a.column_stride, together, weights + 2 * j, rows, sums);
        }
        for (int64_t i = 0; i < rows; i++) {
            totals[i] += sums[i];
        }
    }
}

/* A piece is a block of rows of one result. */
typedef struct {
    ho_product product;
    method multiply;
    int64_t row_block, blocks, pieces_in_task;
} product_plan;

static unsigned run_task(void *context, int64_t task) {
    const product_plan *plan = context;
    const ho_product *p = &plan->product;
    const int64_t first = task * plan->pieces_in_task;
    int64_t index = first / plan->blocks, row = first % plan->blocks * plan->row_block;
    ho_product_notes notes = 0;
    double totals[MAX_ROW_BLOCK];
    for (int64_t piece = 0; piece < plan->pieces_in_task && index < p->stack; piece++) {
        const int64_t rows = ho_min(plan->row_block, p->rows - row);
        const ho_matrices a = ho_matrices_from(p->a, index, row, 0);
        for (int64_t column = 0; column < p->columns; column++) {
            const ho_matrices b = ho_matrices_from(p->b, index, 0, column);
            /* Spelt out, so that it is inlined for a stack of tiny products. */
            if (plan->multiply == by_elements) {
                by_elements(a, b, rows, p->depth, totals);
            } else {
                plan->multiply(a, b, rows, p->depth, totals);
            }
            char *const out = ho_matrices_from(p->out, index, row, column).data;
            notes |= p->out.row_stride == 2 && rows >= MIN_VECTOR_RUN
                         ? store_totals(out, 2, totals, rows)
                         : store_totals(out, p->out.row_stride, totals, rows);
        }
        row += rows;
        if (row == p->rows) {
            row = 0;
            index++;
        }
    }
    return notes;
}

/* A stack of short dot products, DOT_GROUP at a time: run_task would spend longer on each piece. */
static unsigned run_short_dots(void *context, int64_t task) {
    const ho_product *p = context;
    const int64_t first = task * DOT_GROUP, count = ho_min(DOT_GROUP, p->stack - first);
    double totals[DOT_GROUP];
    for (int64_t i = 0; i < count; i++) {
        by_elements(ho_matrices_from(p->a, first + i, 0, 0),
                    ho_matrices_from(p->b, first + i, 0, 0), 1, p->depth, totals + i);
    }
    return store_totals(ho_matrices_from(p->out, first, 0, 0).data, p->out.stack_stride, totals,
                        count);
}

/* The same product with no more columns than rows. */
static ho_product tall(const ho_product *p) {
    if (p->columns <= p->rows) {
        return *p;
    }
    return (ho_product){p->stack,
                        p->columns,
                        p->depth,
                        p->rows,
                        ho_transposed(p->b),
                        ho_transposed(p->a),
                        ho_transposed(p->out)};
}

static method choose_method(const ho_product *p) {
    const bool rows_are_closer = ho_abs(p->a.row_stride) < ho_abs(p->a.column_stride);
    if (p->rows >= MIN_VECTOR_RUN && (rows_are_closer || p->depth < MIN_DOT_DEPTH)) {
        return by_columns;
    }
    return p->depth >= MIN_DOT_DEPTH ? by_dots : by_elements;
}

/* np.convolve asks for one of these for each element. */
static ho_product_notes run_single_dot(const ho_product *p) {
    double total = 0;
    const ho_fp_state saved = ho_fp_enter();
    ho_cpu()->dot_rows(p->a.data, 0, 1, p->b.data, p->depth, &total);
    const ho_product_notes notes = store_result(p->out.data, (float)total);
    ho_fp_leave(saved);
    return notes;
}

ho_product_notes ho_product_run(const ho_product *product) {
    if (product->stack == 1 && product->rows == 1 && product->columns == 1 &&
        product->depth >= MIN_DOT_DEPTH && product->a.column_stride == 2 &&
        product->b.row_stride == 2) {
        return run_single_dot(product);
    }
    product_plan plan = {.product = tall(product)};
    const ho_product *p = &plan.product;
    if (p->stack == 0 || p->columns == 0) {
        return 0;
    }
    plan.multiply = choose_method(p);
    if (plan.multiply == by_elements && p->rows == 1) {
        return ho_parallel(&(ho_work){.run = run_short_dots,
                                      .context = &plan.product,
                                      .tasks = ho_ceil_div(p->stack, DOT_GROUP),
                                      .nanoseconds = (double)p->stack * (double)(p->depth + 2)});
    }
    plan.row_block = DOT_ROW_BLOCK;
    if (plan.multiply == by_dots && p->columns == 1) {
        /* The more rows a block has, the longer are the kernel's streams. */
        const int64_t wanted = ho_min(STREAMED_TERMS / p->depth, p->rows / 16);
        plan.row_block = ho_min(ho_round_up(ho_max(wanted, 1), DOT_ROW_BLOCK), MAX_ROW_BLOCK);
    } else if (plan.multiply == by_columns) {
        /* Long runs come from memory fastest, but every thread needs one. Gathering comes back to
         * the same lines for each column, so those must stay in the cache. */
        const int64_t share = ho_round_up(ho_ceil_div(p->rows, ho_pool_threads()), 256);
        plan.row_block = p->a.row_stride == 2 ? ho_min(share, MAX_ROW_BLOCK) : 256;
    }
    plan.blocks = ho_ceil_div(p->rows, plan.row_block);
    const double terms =
        (double)ho_min(plan.row_block, p->rows) * (double)(p->depth + 16) * (double)p->columns;
    plan.pieces_in_task = (int64_t)(TASK_TERMS / terms) + 1;
    const int64_t pieces = p->stack * plan.blocks;
    return ho_parallel(&(ho_work){.run = run_task,
                                  .context = &plan,
                                  .tasks = ho_ceil_div(pieces, plan.pieces_in_task),
                                  .nanoseconds = 0.1 * terms * (double)pieces});
}

/* Rows that follow one another in memory go as one long row. */
HO_INLINE void join_rows(ho_matrices m, const int64_t shape[3], int64_t joined[3]) {
    const bool rows = m.row_stride == shape[2] * m.column_stride;
    const bool matrices = rows && m.stack_stride == shape[1] * m.row_stride;
    joined[0] = matrices ? 1 : shape[0];
    joined[1] = rows ? 1 : shape[1];
    joined[2] = shape[2] * (rows ? shape[1] : 1) * (matrices ? shape[0] : 1);
}

HO_INLINE void widen_row(float *restrict to, const char *from, int64_t stride, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        to[i] = element(from, i * stride);
    }
}

void ho_widen_matrices(float *to, ho_matrices from, const int64_t shape[3]) {
    int64_t runs[3];
    join_rows(from, shape, runs);
    for (int64_t index = 0; index < runs[0]; index++) {
        for (int64_t row = 0; row < runs[1]; row++, to += runs[2]) {
            const char *x = ho_matrices_from(from, index, row, 0).data;
            if (from.column_stride == 2 && runs[2] >= MIN_VECTOR_RUN) {
                ho_convert(HO_F32, to, HO_BF16, x, runs[2]);
            } else {
                widen_row(to, x, from.column_stride, runs[2]);
            }
        }
    }
}

HO_INLINE ho_product_notes narrow_row(char *restrict to, int64_t stride, const float *from,
                                      int64_t count) {
    ho_product_notes notes = 0;
    for (int64_t i = 0; i < count; i++) {
        notes |= store_result(to + i * stride, from[i]);
    }
    return notes;
}

ho_product_notes ho_narrow_matrices(ho_matrices to, const float *from, const int64_t shape[3]) {
    int64_t runs[3];
    join_rows(to, shape, runs);
    ho_product_notes notes = 0;
    for (int64_t index = 0; index < runs[0]; index++) {
        for (int64_t row = 0; row < runs[1]; row++, from += runs[2]) {
            char *y = ho_matrices_from(to, index, row, 0).data;
            notes |= to.column_stride == 2 ? narrow_row(y, 2, from, runs[2])
                                           : narrow_row(y, to.column_stride, from, runs[2]);
        }
    }
    return notes;
}

/* Whether the bits below some element's sign reach `least`. */
static bool reaches(ho_matrices m, int64_t stack, int64_t rows, int64_t columns, int16_t least) {
    if (columns == 1 || (rows > 1 && ho_abs(m.row_stride) < ho_abs(m.column_stride))) {
        const int64_t length = rows;
        m = ho_transposed(m);
        rows = columns;
        columns = length;
    }
    for (int64_t index = 0; index < stack; index++) {
        for (int64_t row = 0; row < rows; row++) {
            const int16_t *x = (const int16_t *)ho_matrices_from(m, index, row, 0).data;
            const int64_t step = m.column_stride / 2;
            int16_t largest = 0;
            for (int64_t i = 0; i < columns; i++) {
                const int16_t magnitude = x[i * step] & 0x7fff;
                largest = magnitude > largest ? magnitude : largest;
            }
            if (largest >= least) {
                return true;
            }
        }
    }
    return false;
}

static bool operands_reach(const ho_product *p, int16_t least) {
    return reaches(p->b, p->stack, p->depth, p->columns, least) ||
           reaches(p->a, p->stack, p->rows, p->depth, least);
}

unsigned ho_product_flags(const ho_product *product, ho_product_notes notes) {
    const ho_product p = tall(product);
    return (notes & SAW_NAN && !operands_reach(&p, 0x7f81) ? HO_FP_INVALID : 0) |
           (notes & SAW_INFINITY && !operands_reach(&p, 0x7f80) ? HO_FP_OVERFLOW : 0) |
           (notes & SAW_UNDERFLOW ? HO_FP_UNDERFLOW : 0);
}
