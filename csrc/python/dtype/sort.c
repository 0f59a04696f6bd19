/* NumPy passes these functions native byte order. */
#include "python/dtype/sort.h"

#include "loops/sort.h"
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

/* NumPy turns a failure of either of these into a MemoryError. */
static int argsort_for_lexsort(void *data, npy_intp *indices, npy_intp count,
                               void *Py_UNUSED(array)) {
    return ho_argsort(data, indices, count, false) ? 0 : -1;
}

static int sort_or_argsort(PyArrayMethod_Context *context, char *const *data, const npy_intp *count,
                           const npy_intp *Py_UNUSED(strides), NpyAuxData *Py_UNUSED(auxdata)) {
    const int flags = ((PyArrayMethod_SortParameters *)context->parameters)->flags;
    uint16_t *values = (uint16_t *)data[0];
    const bool done = NPY_DTYPE(context->descriptors[1]) != &PyArray_IntpDType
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

void ho_fill_order_functions(PyArray_ArrFuncs *functions) {
    functions->compare = compare;
    functions->argmax = argmax;
    functions->argmin = argmin;
    functions->argsort[NPY_STABLESORT] = argsort_for_lexsort;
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
