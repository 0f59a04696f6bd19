#include "cpu/product_tiles.h"

#include "runtime/platform.h"
#include "runtime/pool.h"

/* A tile is at most TILE square. Thin ones are longer and small ones go together, up to about
 * GROUP_ELEMENTS, to repay the call. */
enum { TILE = 2048, GROUP_ELEMENTS = 1 << 16 };

/* A shorter run is not worth a call. */
enum { MIN_RUN = 16 };

/* Rows that follow one another in memory go as one long row. */
static void join_rows(ho_matrices m, const int64_t shape[3], int64_t joined[3]) {
    const bool rows = m.row_stride == shape[2] * m.column_stride;
    const bool matrices = rows && m.stack_stride == shape[1] * m.row_stride;
    joined[0] = matrices ? 1 : shape[0];
    joined[1] = rows ? 1 : shape[1];
    joined[2] = shape[2] * (rows ? shape[1] : 1) * (matrices ? shape[0] : 1);
}

static void widen_matrices(float *to, ho_matrices from, const int64_t shape[3]) {
    int64_t runs[3];
    join_rows(from, shape, runs);
    const bool by_elements =
        from.format == HO_BF16 && !from.swapped && (runs[2] < MIN_RUN || from.column_stride != 2);
    for (int64_t index = 0; index < runs[0]; index++) {
        for (int64_t row = 0; row < runs[1]; row++, to += runs[2]) {
            const char *x = ho_matrices_from(from, index, row, 0).data;
            if (!by_elements) {
                ho_load_run(HO_F32, to, &from, x, from.column_stride, runs[2]);
                continue;
            }
            for (int64_t i = 0; i < runs[2]; i++) {
                to[i] = ho_load_as_f32(HO_BF16, x + i * from.column_stride);
            }
        }
    }
}

static ho_product_notes narrow_matrices(ho_matrices to, const float *from, const int64_t shape[3]) {
    int64_t runs[3];
    join_rows(to, shape, runs);
    ho_product_notes notes = 0;
    for (int64_t index = 0; index < runs[0]; index++, from += runs[1] * runs[2]) {
        const ho_matrices one = ho_matrices_from(to, index, 0, 0);
        notes |= ho_store_results(&one, from, runs[2], runs[1], runs[2]);
    }
    return notes;
}

/* The float32 memory of one call. As a single block it is reused by malloc from call to call, where
 * several would go back to the system and fault in again. */
typedef struct {
    const ho_blas *blas;
    bool (*interrupted)(void);
    void *owner;
    float *a, *b, *total, *part;
} workspace;

/* The values of a tile, laid out in the same order. */
static ho_float_matrices widen(float *values, ho_matrices tile, int64_t stack, int64_t rows,
                               int64_t columns) {
    const bool transposed = ho_abs(tile.row_stride) < ho_abs(tile.column_stride);
    const ho_float_matrices wide = {
        values, {stack, transposed ? columns : rows, transposed ? rows : columns}, transposed};
    widen_matrices(values, transposed ? ho_transposed(tile) : tile, wide.shape);
    return wide;
}

static ho_product_notes multiply_tile(const workspace *work, const ho_product *p) {
    ho_product_notes notes = 0;
    ho_float_matrices out = {work->total, {p->stack, p->rows, p->columns}, false};
    for (int64_t k = 0; k < p->depth; k += TILE, out.data = work->part) {
        const int64_t depth = ho_min(TILE, p->depth - k);
        const ho_float_matrices a =
            widen(work->a, ho_matrices_from(p->a, 0, 0, k), p->stack, p->rows, depth);
        const ho_float_matrices b = widen(work->b, ho_matrices_from(p->b, 0, k, 0),
                                          p->b.stack_stride ? p->stack : 1, depth, p->columns);
        if ((work->interrupted && work->interrupted()) ||
            !work->blas->multiply(work->owner, a, b, out)) {
            return HO_INTERRUPTED;
        }
        notes |= ho_float32_flags(&p->out);
        for (int64_t i = 0; k > 0 && i < p->stack * p->rows * p->columns; i++) {
            work->total[i] += work->part[i];
        }
    }
    return notes | narrow_matrices(p->out, work->total, out.shape);
}

ho_product_notes ho_product_by_tiles(const ho_product *p, const ho_blas *blas,
                                     bool (*interrupted)(void)) {
    const int64_t depth = ho_min(p->depth, TILE);
    const int64_t rows = ho_min(p->rows, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, p->columns)));
    const int64_t columns = ho_min(p->columns, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, rows)));
    const int64_t largest = ho_max(rows * columns, depth * ho_max(rows, columns));
    const int64_t group = ho_min(p->stack, ho_max(1, GROUP_ELEMENTS / largest));

    const int64_t size =
        group * ((rows + columns) * depth + rows * columns * (p->depth > TILE ? 2 : 1));
    workspace work = {.blas = blas, .interrupted = interrupted};
    if (!(work.a = blas->allocate(size, &work.owner))) {
        return HO_PRODUCT_FAILED;
    }
    work.b = work.a + group * rows * depth;
    work.total = work.b + group * depth * columns;
    work.part = work.total + group * rows * columns;

    ho_product_notes notes = 0;
    const ho_fp_state saved = ho_fp_enter();
    for (int64_t index = 0; index < p->stack; index += group) {
        for (int64_t row = 0; row < p->rows; row += rows) {
            for (int64_t column = 0; column < p->columns && !(notes & HO_INTERRUPTED);
                 column += columns) {
                const ho_product tile = {ho_min(group, p->stack - index),
                                         ho_min(rows, p->rows - row),
                                         p->depth,
                                         ho_min(columns, p->columns - column),
                                         ho_matrices_from(p->a, index, row, 0),
                                         ho_matrices_from(p->b, index, 0, column),
                                         ho_matrices_from(p->out, index, row, column)};
                notes |= multiply_tile(&work, &tile);
            }
        }
    }
    ho_fp_leave(saved);
    blas->release(work.owner);
    return notes;
}
