#include "cpu/product_tiles.h"

#include "runtime/platform.h"

/* A tile is at most TILE square. Thin ones are longer and small ones go together, up to about
 * GROUP_ELEMENTS, to repay the call. */
enum { TILE = 2048, GROUP_ELEMENTS = 1 << 16 };

bool ho_product_suits_blas(const ho_product *p) {
    const double terms = (double)p->rows * (double)p->depth * (double)p->columns;
    /* Up to this many columns, reading the matrix once for each beats widening it. */
    const int64_t skinny = p->depth < 32 ? 1 : p->depth < 512 ? 4 : 8;
    return ho_min(p->rows, p->columns) > skinny && terms * (double)p->stack >= 8192;
}

/* The float32 memory of one call. As a single block it is reused by malloc from call to call, where
 * several would go back to the system and fault in again. */
typedef struct {
    const ho_blas *blas;
    float *a, *b, *total, *part;
} workspace;

/* The values of a tile, laid out in the same order. */
static ho_float_matrices widen(float *values, ho_matrices tile, int64_t stack, int64_t rows,
                               int64_t columns) {
    const bool transposed = ho_abs(tile.row_stride) < ho_abs(tile.column_stride);
    const ho_float_matrices wide = {
        values, {stack, transposed ? columns : rows, transposed ? rows : columns}, transposed};
    ho_widen_matrices(values, transposed ? ho_transposed(tile) : tile, wide.shape);
    return wide;
}

static bool multiply_tile(const workspace *work, const ho_product *p, ho_product_notes *notes) {
    ho_float_matrices out = {work->total, {p->stack, p->rows, p->columns}, false};
    for (int64_t k = 0; k < p->depth; k += TILE, out.data = work->part) {
        const int64_t depth = ho_min(TILE, p->depth - k);
        const ho_float_matrices a =
            widen(work->a, ho_matrices_from(p->a, 0, 0, k), p->stack, p->rows, depth);
        const ho_float_matrices b = widen(work->b, ho_matrices_from(p->b, 0, k, 0),
                                          p->b.stack_stride ? p->stack : 1, depth, p->columns);
        if (!work->blas->multiply(work->blas->context, a, b, out)) {
            return false;
        }
        for (int64_t i = 0; k > 0 && i < p->stack * p->rows * p->columns; i++) {
            work->total[i] += work->part[i];
        }
    }
    *notes |= ho_narrow_matrices(p->out, work->total, out.shape);
    return true;
}

bool ho_product_by_tiles(const ho_product *p, const ho_blas *blas, ho_product_notes *notes) {
    const int64_t depth = ho_min(p->depth, TILE);
    const int64_t rows = ho_min(p->rows, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, p->columns)));
    const int64_t columns = ho_min(p->columns, ho_max(TILE, GROUP_ELEMENTS / ho_max(depth, rows)));
    const int64_t largest = ho_max(rows * columns, depth * ho_max(rows, columns));
    const int64_t group = ho_min(p->stack, ho_max(1, GROUP_ELEMENTS / largest));

    const int64_t size =
        group * ((rows + columns) * depth + rows * columns * (p->depth > TILE ? 2 : 1));
    workspace work = {blas, .a = blas->allocate(blas->context, size)};
    if (!work.a) {
        return false;
    }
    work.b = work.a + group * rows * depth;
    work.total = work.b + group * depth * columns;
    work.part = work.total + group * rows * columns;

    bool done = true;
    const ho_fp_state saved = ho_fp_enter();
    for (int64_t index = 0; index < p->stack; index += group) {
        for (int64_t row = 0; row < p->rows; row += rows) {
            for (int64_t column = 0; column < p->columns && done; column += columns) {
                const ho_product tile = {ho_min(group, p->stack - index),
                                         ho_min(rows, p->rows - row),
                                         p->depth,
                                         ho_min(columns, p->columns - column),
                                         ho_matrices_from(p->a, index, row, 0),
                                         ho_matrices_from(p->b, index, 0, column),
                                         ho_matrices_from(p->out, index, row, column)};
                done = multiply_tile(&work, &tile, notes);
            }
        }
    }
    ho_fp_leave(saved);
    return done;
}
