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
} ho_dtype;

extern ho_dtype ho_dtypes[];
extern const size_t ho_dtype_count;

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

static inline bool ho_is_any_bfloat16(PyArray_Descr *descr) {
    return ho_find_dtype(descr) == &ho_dtypes[0];
}

#endif
