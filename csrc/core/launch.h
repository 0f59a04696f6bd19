/* What the host hands to the CUDA kernels, and the lists of kernels that both sides expand. */
#ifndef HALFOPS_CORE_LAUNCH_H
#define HALFOPS_CORE_LAUNCH_H

#include "core/map.h"
#include "core/reduction.h"
#include "core/step.h"

enum { HO_BLOCK_THREADS = 256, HO_WARP = 32, HO_VECTOR_BYTES = 16 };

/* The elements in a pack of arrays of these formats: a vector of the widest, and at most 8. */
HO_CONSTEXPR int ho_pack_length(const ho_format *formats, int count) {
    int size = 2;
    for (int k = 0; k < count; k++) {
        size = ho_format_size(formats[k]) > size ? ho_format_size(formats[k]) : size;
    }
    return HO_VECTOR_BYTES / size;
}

/* Reductions. X(accumulation, format), for each of which there are three kernels. */
#define HO_EACH_ACCUMULATION(X, format)                                                            \
    X(SUM, format)                                                                                 \
    X(SQUARE_SUM, format)                                                                          \
    X(VARIANCE, format) X(LOGSUMEXP, format) X(EXTREME, format) X(ARG_EXTREME, format)
#define HO_EACH_REDUCTION(X)                                                                       \
    HO_EACH_ACCUMULATION(X, BF16) HO_EACH_ACCUMULATION(X, F16) HO_EACH_ACCUMULATION(X, F32)
enum { HO_ACCUMULATIONS = HO_ARG_EXTREME + 1 };

/* A thread loads a batch of units before it uses any. A unit is a vector along a row, one element,
 * or HO_COLUMN_WIDTH neighbouring outputs' elements. */
enum { HO_VECTOR_BATCH = 4, HO_ELEMENT_BATCH = 8, HO_COLUMN_BATCH = 8, HO_COLUMN_WIDTH = 4 };

/* Up to this length, on one axis, a thread takes this many outputs. */
enum { HO_SHORT_LENGTH = 4, HO_SHORT_OUTPUTS = 4 };

typedef struct {
    int64_t length, strides[2]; /* in the input, and in the output */
} ho_reduce_axis;

/* A block takes one segment of a tile of outputs. 2^along_bits of its threads share each output:
 * neighbouring threads, or with `by_columns` the most distant ones. */
typedef struct {
    ho_reduction how;
    const char *in;
    char *out;
    /* If set, [outputs][segments] partials are written here in place of results. */
    ho_partial *partials;
    int64_t outputs, length;
    unsigned tiles, segments;
    int along_bits;
    bool by_columns;
    bool vectors; /* The innermost reduced axis is contiguous; and aligned, if there are others. */
    int kept, reduced;
    ho_reduce_axis axes[HO_MAX_DIMS + 1]; /* the kept ones, then the reduced; outermost first */
} ho_reduce_launch;

/* softmax, with teams as for a reduction: X(name, format, logarithm, vectors). */
#define HO_EACH_SOFTMAX_OF(X, F)                                                                   \
    X(softmax, F, false, false)                                                                    \
    X(softmax_vectors, F, false, true)                                                             \
    X(log_softmax, F, true, false) X(log_softmax_vectors, F, true, true)
#define HO_EACH_SOFTMAX(X)                                                                         \
    HO_EACH_SOFTMAX_OF(X, BF16) HO_EACH_SOFTMAX_OF(X, F16) HO_EACH_SOFTMAX_OF(X, F32)
enum { HO_SOFTMAX_BATCH = 4 };

typedef struct {
    int64_t length, strides[HO_SOFTMAX_OPERANDS];
} ho_softmax_axis;

typedef struct {
    char *data[HO_SOFTMAX_OPERANDS]; /* The mask may be NULL. */
    int64_t steps[HO_SOFTMAX_OPERANDS];
    int64_t rows, length;
    int along_bits;
    bool by_columns;
    int ndim;
    ho_softmax_axis axes[HO_MAX_DIMS]; /* of the rows' starts */
} ho_softmax_launch;

/* Elementwise work. A thread takes a few packs of consecutive elements, or as many single ones. */
enum { HO_MAP_PACKS = 2, HO_STRIDED_ELEMENTS = 4 };

/* The dense maps that get code of their own: X(name, kind, output, first input, second input). */
#define HO_COMMON_MAPS(X)                                                                          \
    X(logaddexp_bf16, HO_LOGADDEXP, HO_BF16, HO_BF16, HO_BF16)                                     \
    X(logaddexp_f16, HO_LOGADDEXP, HO_F16, HO_F16, HO_F16)                                         \
    X(logaddexp_f32, HO_LOGADDEXP, HO_F32, HO_F32, HO_F32)                                         \
    X(logaddexp2_bf16, HO_LOGADDEXP2, HO_BF16, HO_BF16, HO_BF16)                                   \
    X(classify_bf16, HO_CLASSIFY, HO_BOOL, HO_BF16, HO_ABSENT)                                     \
    X(classify_f16, HO_CLASSIFY, HO_BOOL, HO_F16, HO_ABSENT)                                       \
    X(narrow_bf16, HO_CAST, HO_BF16, HO_F32, HO_ABSENT)                                            \
    X(widen_bf16, HO_CAST, HO_F32, HO_BF16, HO_ABSENT)

/* A stride for each operand, and one for the index in C order. */
typedef struct {
    int64_t length, strides[HO_MAP_OPERANDS + 1];
} ho_map_axis;

typedef struct {
    ho_map map;
    char *data[HO_MAP_OPERANDS];
    int64_t count;
    uint32_t first_index;
} ho_map_launch;

typedef struct {
    ho_map_launch dense;
    int ndim;
    ho_map_axis axes[HO_MAX_DIMS];
} ho_strided_map_launch;

typedef struct {
    int64_t length, strides[1];
} ho_term_axis;

/* An array of a weighted sum, with axes of its own for the elements in C order. */
typedef struct {
    char *data;
    const ho_term_axis *axes;
    double weight;
    ho_format format;
    int ndim;
} ho_term_item;

typedef struct {
    const ho_term_item *items; /* the terms, and then the output */
    int64_t terms, count;
} ho_weighted_sum_launch;

typedef struct {
    int64_t length, strides[HO_SLOTS + 1];
} ho_step_axis;

/* One parameter. The strided kernel reads `axes`. */
typedef struct {
    char *data[HO_SLOTS];
    const ho_step_axis *axes;
    int64_t count;
    ho_step_scalars scalars;
    ho_step_form form;
    int ndim;
    uint32_t first_block, first_index;
} ho_step_item;

/* A launch for one dense parameter needs no table in device memory. */
typedef struct {
    const ho_step_item *items; /* NULL for `only` */
    int count;
    ho_step_item only;
} ho_step_launch;

#endif
