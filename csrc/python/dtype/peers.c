/* Once both dtypes exist, only NumPy's legacy interface can add a cast between them. */
#include "python/dtype/peers.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "python/fp_flags.h"
#include "runtime/dispatch.h"
#include "runtime/platform.h"

enum { MOST_TYPES = NPY_VSTRING - NPY_USERDEF, CHUNK = 512 };

/* A type that halfops has no format for is converted by table, through bfloat16. */
typedef struct {
    uint16_t widened[1 << 8];
    uint8_t narrowed[1 << 16];
} peer_tables;

/* By type number. Owned for good. */
static _Atomic(const peer_tables *) others[MOST_TYPES];

bool ho_is_peer(int type_num) {
    return type_num >= NPY_USERDEF && type_num - NPY_USERDEF < MOST_TYPES &&
           others[type_num - NPY_USERDEF];
}

static void convert(ho_format to, void *out, ho_format from, void *in, int64_t count) {
    if (from == to) {
        memmove(out, in, (size_t)(count * ho_format_size(from)));
        return;
    }
    const ho_fp_state saved = ho_fp_enter();
    const unsigned flags = ho_cpu()->cast(&(ho_cast){.from = from, .to = to, .reports = true},
                                          &(ho_block){.data = {out, in}, .count = count});
    ho_fp_leave(saved);
    ho_raise_fp_flags(flags);
}

static void cast_with_peer(void *from, void *to, npy_intp count, void *from_array, void *to_array) {
    const ho_dtype *source = ho_dtype_of_array(from_array), *target = ho_dtype_of_array(to_array);
    if (source && target) {
        convert(target->format, to, source->format, from, count);
        return;
    }
    const int other = PyArray_TYPE((PyArrayObject *)(source ? to_array : from_array));
    const peer_tables *tables = others[other - NPY_USERDEF];
    uint16_t exact[CHUNK];
    for (npy_intp i = 0; i < count; i += CHUNK) {
        const npy_intp part = ho_min(CHUNK, count - i);
        if (source) {
            convert(HO_BF16, exact, source->format,
                    (char *)from + i * ho_format_size(source->format), part);
            for (npy_intp j = 0; j < part; j++) {
                ((uint8_t *)to)[i + j] = tables->narrowed[exact[j]];
            }
        } else if (target) {
            for (npy_intp j = 0; j < part; j++) {
                exact[j] = tables->widened[((const uint8_t *)from)[i + j]];
            }
            convert(target->format, (char *)to + i * ho_format_size(target->format), HO_BF16, exact,
                    part);
        }
    }
}

static int add_cast(PyArray_Descr *from, PyArray_Descr *to, bool safe) {
    return PyArray_RegisterCastFunc(from, to->type_num, cast_with_peer) < 0 ||
                   (safe && PyArray_RegisterCanCast(from, to->type_num, NPY_NOSCALAR) < 0)
               ? -1
               : 0;
}

PyObject *ho_add_peer_casts(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArray_Descr *theirs;
    const char *given = NULL;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(args, "O!|y#", &PyArrayDescr_Type, &theirs, &given, &size)) {
        return NULL;
    }
    const ho_dtype *twin = ho_find_dtype(theirs);
    const int index = theirs->type_num - NPY_USERDEF;
    if (!PyTypeNum_ISUSERDEF(theirs->type_num) || index >= MOST_TYPES ||
        (twin ? twin->meta == NPY_DTYPE(theirs)
              : size != sizeof(peer_tables) || PyDataType_ELSIZE(theirs) != 1)) {
        Py_RETURN_FALSE;
    }
    if (!twin) {
        peer_tables *tables = malloc(sizeof *tables);
        if (!tables) {
            return PyErr_NoMemory();
        }
        others[index] = memcpy(tables, given, sizeof *tables);
    }
    /* Their types promote by which casts are safe. With these, they agree with ho_common_dtype. */
    for (const ho_dtype *ours = ho_dtypes; ours < ho_dtypes + ho_dtype_count; ours++) {
        if (add_cast(ours->meta->singleton, theirs, ours == twin) < 0 ||
            add_cast(theirs, ours->meta->singleton, ours == twin || ours->format == HO_BF16) < 0) {
            return NULL;
        }
    }
    Py_RETURN_TRUE;
}
