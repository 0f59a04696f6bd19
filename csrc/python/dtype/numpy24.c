/* Without a type number, einsum misreads the dtype and np.save pickles it; without the DType API,
 * Python scalars are not weak. NumPy 2.4 has no call that gives both, so this registers one of each
 * and hands the legacy descriptor over to the new class. */
#include "python/dtype/numpy24.h"

enum { LEGACY_FLAG = 1 };

int ho_register_on_numpy_2_4(PyArray_DTypeMeta *dtype, PyArrayDTypeMeta_Spec *spec,
                             PyArray_DescrProto *proto) {
    /* A scalar type maps to one class only, and a placeholder that is no np.generic to none. */
    proto->typeobj = &PyBaseObject_Type;
    const int type_num = PyArray_RegisterDataType(proto);
    if (type_num < 0 || PyArrayInitDTypeMeta_FromSpec(dtype, spec) < 0) {
        return -1;
    }
    PyArray_Descr *descr = PyArray_DescrFromType(type_num);
    if (!descr) {
        return -1;
    }
    dtype->type_num = type_num;
    dtype->singleton = descr;
    dtype->flags |= LEGACY_FLAG;
    Py_SET_TYPE(descr, (PyTypeObject *)dtype);
    Py_SETREF(descr->typeobj, (PyTypeObject *)Py_NewRef(spec->typeobj));
    *PyDataType_GetArrFuncs(descr) = *proto->f;
    return 0;
}
