/* What the files that make up the DType share with each other. Functions that return an int give -1
 * with an exception set, and those that return an object give a new reference or NULL. */
#ifndef HALFOPS_PYTHON_DTYPE_PARTS_H
#define HALFOPS_PYTHON_DTYPE_PARTS_H

#include "python/dtype/dtype.h"

#include "core/formats.h"

/* NumPy expects the value of a user scalar straight after the object's header. */
typedef struct {
    PyObject ob_base;
    uint16_t bits;
} ho_scalar;

/* scalar.c */
extern PyTypeObject ho_scalar_type;
int ho_ready_scalar_type(void);

/* convert.c. A double that rounds to the bfloat16 that the number or text itself would. */
int ho_object_to_double(PyObject *object, double *value);
/* Rounds, and reports an overflow as np.errstate asks. */
int ho_round_and_report(double value, uint16_t *bits);
/* The shortest decimal that reads back as the same value. */
PyObject *ho_bf16_to_text(uint16_t bits);
PyArray_FromStrFunc ho_read_from_string;
PyArray_ScanFunc ho_read_from_file;

/* casts.c. The casts to and from NumPy's own dtypes, ending in NULL. */
PyArrayMethod_Spec **ho_cast_specs(void);
/* Registers casts to and from another package's bfloat16 descriptor. */
PyObject *ho_add_peer_casts(PyObject *module, PyObject *descr);

/* casts_text.c */
PyArrayMethod_ResolveDescriptors ho_resolve_to_text, ho_resolve_from_text;
PyArrayMethod_StridedLoop ho_cast_to_text, ho_cast_from_text;

/* array_functions.c */
void ho_fill_array_functions(PyArray_ArrFuncs *functions);
PyArray_CopySwapNFunc ho_copy_elements;
/* Keeps the unrounded value of an element that was just set, for np.arange. */
void ho_note_element(const void *element, double value);

/* dot.c */
PyArray_DotFunc ho_dot;
/* To be called before each of NumPy's products begins, in the same thread. */
void ho_forget_dot_operands(void);
int ho_probe_dot(void);

/* sort.c */
void ho_fill_order_functions(PyArray_ArrFuncs *functions);
int ho_add_sort_methods(void);

/* dtype_weak.c. Takes the function that the DType was registered with. */
void ho_keep_python_scalars_weak(PyArrayDTypeMeta_CommonDType *ours);

/* dtype_numpy24.c. What the slot NPY_DT_legacy_descriptor_proto does from NumPy 2.5 on. */
int ho_register_on_numpy_2_4(PyArray_DTypeMeta *dtype, PyArrayDTypeMeta_Spec *spec,
                             PyArray_DescrProto *proto);

/* An element at any alignment. */
static inline uint16_t ho_load_element(const void *from, bool swap) {
    uint16_t bits;
    memcpy(&bits, from, sizeof bits);
    return swap ? (uint16_t)(bits << 8 | bits >> 8) : bits;
}

static inline void ho_store_element(void *to, uint16_t bits, bool swap) {
    bits = ho_load_element(&bits, swap);
    memcpy(to, &bits, sizeof bits);
}

/* Exact in any floating-point mode, and raises nothing: the processor's own conversion would flush
 * a subnormal if another library has asked for that, and call a signalling NaN invalid. */
static inline double ho_element_value(uint16_t bits) {
    const uint16_t size = bits & 0x7fff;
    if (size < 0x80) {
        return (bits >> 15 ? -0x1p-133 : 0x1p-133) * size;
    }
    return ho_bf16_to_f32(size > 0x7f80 ? bits | 0x40 : bits);
}

/* Zero, or finite and above the smallest normal size: no rounding to it raises an exception. */
static inline bool ho_is_plain(uint16_t bits) {
    const uint16_t size = bits & 0x7fff;
    return size == 0 || (size > 0x80 && size < 0x7f80);
}

/* Rounds, and tells whether the result is plain and no underflow to zero. */
static inline bool ho_round_plain(double value, uint16_t *bits) {
    *bits = ho_bf16_from_f64(value);
    return ho_is_plain(*bits) && ((*bits & 0x7fff) != 0 || ho_f64_bits(value) << 1 == 0);
}

#endif
