/* NumPy passes these functions native byte order. */
#include "python/dtype/sort.h"

#include "loops/sort.h"
#include "loops/sort_bytes.h"
#include "python/dtype/element.h"

/* NPY_SORT_DESCENDING, which NumPy has from 2.5 on. */
enum { DESCENDING = 4 };

static int compare(const void *a, const void *b, void *Py_UNUSED(array)) {
    const int left = ho_order_key(ho_load_element(a, false), false);
    const int right = ho_order_key(ho_load_element(b, false), false);
    return (left > right) - (left < right);
}

static int argmax(void *data, npy_intp count, npy_intp *index, void *Py_UNUSED(array)) {
    *index = ho_find_extreme(data, count, false);
    return 0;
}

static int argmin(void *data, npy_intp count, npy_intp *index, void *Py_UNUSED(array)) {
    *index = ho_find_extreme(data, count, true);
    return 0;
}

static int compare_narrow(const void *a, const void *b, void *array) {
    const uint8_t *ranks = ho_dtype_of_array(array)->ranks[0];
    const int left = ranks[*(const uint8_t *)a], right = ranks[*(const uint8_t *)b];
    return (left > right) - (left < right);
}

static int argmax_narrow(void *data, npy_intp count, npy_intp *index, void *array) {
    *index = ho_find_last_rank(data, count, ho_dtype_of_array(array)->ranks[0]);
    return 0;
}

static int argmin_narrow(void *data, npy_intp count, npy_intp *index, void *array) {
    *index = ho_find_last_rank(data, count, ho_dtype_of_array(array)->ranks[1]);
    return 0;
}

/* NumPy turns a failure of any of these into a MemoryError. */
static int argsort_for_lexsort(void *data, npy_intp *indices, npy_intp count,
                               void *Py_UNUSED(array)) {
    return ho_argsort(data, indices, count, false) ? 0 : -1;
}

static int argsort_narrow_for_lexsort(void *data, npy_intp *indices, npy_intp count, void *array) {
    return ho_argsort_bytes(data, indices, count, ho_dtype_of_array(array)->ranks[0]) ? 0 : -1;
}

static int sort_or_argsort(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                           const npy_intp *Py_UNUSED(strides), NpyAuxData *Py_UNUSED(auxdata)) {
    const int flags = ((PyArrayMethod_SortParameters *)context->parameters)->flags;
    const bool in_place = NPY_DTYPE(context->descriptors[1]) != &PyArray_IntpDType;
    const ho_dtype *dtype = ho_dtype_of(context->descriptors[0]);
    if (ho_is_narrow(dtype->format)) {
        const uint8_t *ranks = dtype->ranks[(flags & DESCENDING) != 0];
        uint8_t *codes = (uint8_t *)data[0];
        const bool done = in_place ? ho_sort_bytes(codes, *count, ranks)
                                   : ho_argsort_bytes(codes, (npy_intp *)data[1], *count, ranks);
        return done ? 0 : -1;
    }
    uint16_t *values = (uint16_t *)data[0];
    const bool done = in_place
                          ? ho_sort(values, *count, flags & DESCENDING, flags & NPY_SORT_STABLE)
                          : ho_argsort(values, (npy_intp *)data[1], *count, flags & DESCENDING);
    return done ? 0 : -1;
}

/* NumPy 2.4 crashes in its default for this slot when it sorts. */
static int get_loop(PyArrayMethod_Context *Py_UNUSED(context), int Py_UNUSED(aligned),
                    int Py_UNUSED(move_references), const npy_intp *Py_UNUSED(strides),
                    PyArrayMethod_StridedLoop **loop, NpyAuxData **auxdata,
                    NPY_ARRAYMETHOD_FLAGS *flags) {
    *loop = sort_or_argsort;
    *auxdata = NULL;
    *flags = NPY_METH_NO_FLOATINGPOINT_ERRORS;
    return 0;
}

void ho_fill_order_functions(ho_dtype *dtype) {
    PyArray_ArrFuncs *functions = &dtype->functions;
    const bool narrow = ho_is_narrow(dtype->format);
    functions->compare = narrow ? compare_narrow : compare;
    functions->argmax = narrow ? argmax_narrow : argmax;
    functions->argmin = narrow ? argmin_narrow : argmin;
    functions->argsort[NPY_STABLESORT] = narrow ? argsort_narrow_for_lexsort : argsort_for_lexsort;
}

int ho_add_sort_methods(ho_dtype *dtype) {
    PyArray_DTypeMeta *sort_dtypes[] = {dtype->meta, dtype->meta};
    PyArray_DTypeMeta *argsort_dtypes[] = {dtype->meta, &PyArray_IntpDType};
    PyType_Slot slots[] = {{NPY_METH_get_loop, get_loop}, {0, NULL}};
    PyArrayMethod_Spec specs[] = {
        {"halfops_sort", 1, 1, NPY_NO_CASTING, 0, sort_dtypes, slots},
        {"halfops_argsort", 1, 1, NPY_NO_CASTING, 0, argsort_dtypes, slots},
    };
    PyUFunc_LoopSlot methods[] = {{"sort", &specs[0]}, {"argsort", &specs[1]}, {NULL, NULL}};
    return PyUFunc_AddLoopsFromSpecs(methods);
}
