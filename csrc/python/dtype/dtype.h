/* The table of the dtypes that halfops defines. All of it is valid after ho_init_dtype. */
#ifndef HALFOPS_PYTHON_DTYPE_DTYPE_H
#define HALFOPS_PYTHON_DTYPE_DTYPE_H

#include "python/module.h"

#include "core/formats.h"

typedef struct {
    ho_format format;
    /* dtype.kind and dtype.char. */
    char kind, character;
    const char *class_name, *doc;

    /* The rest is filled in from the table of formats, and NumPy keeps pointers into it. */
    char full_name[32];      /* Pickles and .npy files hold this name, so it is kept for good. */
    PyArray_DTypeMeta *meta; /* The DType class. Owned for good. */
    PyTypeObject scalar_type;
    PyArray_ArrFuncs functions;
    PyArray_DescrProto proto;
    /* For each code of a narrow format: its value as a bfloat16, and its place in ascending and in
     * descending order. */
    uint16_t widened[256];
    uint8_t ranks[2][256];
} ho_dtype;

extern ho_dtype ho_dtypes[];
extern const size_t ho_dtype_count;

/* The abstract base of all their classes, so that one promoter serves every row. */
extern PyArray_DTypeMeta *ho_base_dtype;

/* The class of the first row, which alone has arithmetic. */
#define ho_bfloat16_dtype (*ho_dtypes[0].meta)

/* Its descriptor in native byte order: a borrowed reference. */
static inline PyArray_Descr *ho_bfloat16_descr(void) { return ho_bfloat16_dtype.singleton; }

/* The row of one of our own descriptors. */
static inline ho_dtype *ho_dtype_of(PyArray_Descr *descr) {
    ho_dtype *dtype = ho_dtypes;
    while (dtype->meta != NPY_DTYPE(descr)) {
        dtype++;
    }
    return dtype;
}

/* The row of a descriptor that is ours, or is another package's of the same name and size, such as
 * ml_dtypes', in either byte order. NULL for any other. */
ho_dtype *ho_find_dtype(PyArray_Descr *descr);

/* The same for the array that NumPy hands to a legacy function. */
static inline ho_dtype *ho_dtype_of_array(void *array) {
    return ho_find_dtype(PyArray_DESCR((PyArrayObject *)array));
}

#endif
