/* A source is first rounded to a double. That misleads the second rounding only when the double is
 * halfway between two values of the dtype, and then the source is compared with it exactly. */
#include "python/dtype/convert.h"

#include <float.h>
#include <numpy/arrayscalars.h>

#include "python/dtype/code.h"

/* The neighbour of larger size for a positive direction, of smaller for a negative. */
static double nudge(double value, int direction) {
    return ho_f64_from_bits(ho_f64_bits(value) + (uint64_t)(int64_t)direction);
}

static bool is_halfway(const ho_dtype *dtype, double value) {
    const uint16_t beyond_bfloat16 = (uint16_t)ho_f32_bits(ho_f32_round_to_odd(value));
    if (!ho_is_narrow(dtype->format)) {
        return beyond_bfloat16 == 0x8000;
    }
    /* Their halfway points are bfloat16 values. */
    return !beyond_bfloat16 && value != 0 && isfinite(value) &&
           ho_round_to_code(dtype, nudge(value, 1), NULL) !=
               ho_round_to_code(dtype, nudge(value, -1), NULL);
}

/* Breaks the tie when `text` was read as `*value`. They are so close that the significant digits
 * decide; a halfway point has at most 97 of them. */
static int break_tie_by_digits(PyObject *text, double *value) {
    char *exact = PyOS_double_to_string(fabs(*value), 'e', 100, 0, NULL);
    if (!exact) {
        return -1;
    }
    exact[1] = exact[0];
    const char *const first = exact + 1, *next = first;
    int difference = 0;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text) && !difference; i++) {
        const Py_UCS4 character = PyUnicode_READ_CHAR(text, i);
        const int digit = Py_UNICODE_TODECIMAL(character);
        if (character == 'e' || character == 'E') {
            break;
        }
        if (digit > 0 || (digit == 0 && next != first)) {
            difference = digit - (*next == 'e' ? 0 : *next++ - '0');
        }
    }
    if (!difference) {
        difference = next[strspn(next, "0")] == 'e' ? 0 : -1;
    }
    /* The text is 99.9..., just under a halfway point that is a power of ten. */
    const bool shorter = difference == 8 && next == first + 1;
    *value = nudge(*value, shorter ? -1 : difference);
    PyMem_Free(exact);
    return 0;
}

static int text_to_double(const ho_dtype *dtype, PyObject *object, double *value) {
    PyObject *number = PyFloat_FromString(object);
    if (!number) {
        return -1;
    }
    *value = PyFloat_AS_DOUBLE(number);
    Py_DECREF(number);
    if (!is_halfway(dtype, *value)) {
        return 0;
    }
    PyObject *text = PyUnicode_Check(object) ? Py_NewRef(object)
                                             : PyUnicode_FromEncodedObject(object, "latin-1", NULL);
    const int status = text ? break_tie_by_digits(text, value) : -1;
    Py_XDECREF(text);
    return status;
}

/* 1, 0 or -1 as the object is above, at or below the value; 0 also if it has no order. */
static int compare_exactly(PyObject *object, double value, int *order) {
    /* NumPy's integers would be compared as doubles. */
    PyObject *exact = PyArray_IsScalar(object, Integer) ? PyNumber_Long(object) : Py_NewRef(object);
    PyObject *other = exact ? PyFloat_FromDouble(value) : NULL;
    const int above = other ? PyObject_RichCompareBool(exact, other, Py_GT) : -1;
    const int below = above < 0 ? -1 : PyObject_RichCompareBool(exact, other, Py_LT);
    Py_XDECREF(exact);
    Py_XDECREF(other);
    *order = below < 0 ? 0 : above - below;
    if (below < 0) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) {
            return -1;
        }
        PyErr_Clear();
    }
    return 0;
}

static int number_to_double(const ho_dtype *dtype, PyObject *object, double *value) {
    int order;
    PyObject *number = PyNumber_Float(object);
    if (number) {
        *value = PyFloat_AS_DOUBLE(number);
        Py_DECREF(number);
        if (is_halfway(dtype, *value)) {
            if (compare_exactly(object, *value, &order) < 0) {
                return -1;
            }
            *value = nudge(*value, *value < 0 ? -order : order);
        }
        return 0;
    }
    if (PyLong_Check(object) && PyErr_ExceptionMatches(PyExc_OverflowError)) {
        PyErr_Clear();
        const int status = compare_exactly(object, 0, &order);
        *value = order * DBL_MAX;
        return status;
    }
    if (PySequence_Check(object) && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_SetString(PyExc_ValueError, "setting an array element with a sequence.");
    }
    return -1;
}

int ho_object_to_double(const ho_dtype *dtype, PyObject *object, double *value) {
    if (PyFloat_Check(object)) {
        *value = PyFloat_AS_DOUBLE(object);
        return 0;
    }
    if (object == Py_None) {
        *value = NAN;
        return 0;
    }
    return PyUnicode_Check(object) || PyBytes_Check(object)
               ? text_to_double(dtype, object, value)
               : number_to_double(dtype, object, value);
}

int ho_round_and_report(const ho_dtype *dtype, double value, uint16_t *code) {
    unsigned flags;
    *code = ho_round_to_code(dtype, value, &flags);
    const int error = flags & HO_FP_OVERFLOW ? NPY_FPE_OVERFLOW : NPY_FPE_INVALID;
    return flags ? PyUFunc_GiveFloatingpointErrors("cast", error) : 0;
}

/* The double nearest to the shortest decimal that reads as the bfloat16 `size`, which is a positive
 * and finite value of the dtype; -1 on failure. Four digits are always enough. Under 1000, fewer
 * than the integer part has would be no shorter. */
static double shortest_decimal(const ho_dtype *dtype, uint16_t size, int *digits) {
    const double value = ho_element_value(size);
    const double above = 1 + ldexp(1, -2 - ho_info(dtype->format).fraction);
    for (*digits = value < 1000 ? 1 + (value >= 10) + (value >= 100) : 1;; ++*digits) {
        /* Above a power of two the gap is twice that below, so a farther decimal may do there. */
        for (int attempt = 0; attempt < (size & 0x7f ? 1 : 2); attempt++) {
            char *text =
                PyOS_double_to_string(value * (attempt ? above : 1), 'e', *digits - 1, 0, NULL);
            double decimal = -1;
            PyObject *object = text ? PyUnicode_FromString(text) : NULL;
            const bool failed = !object || text_to_double(dtype, object, &decimal) < 0;
            Py_XDECREF(object);
            PyMem_Free(text);
            if (failed) {
                return -1;
            }
            unsigned flags;
            if (ho_widen_code(dtype, ho_round_to_code(dtype, decimal, &flags)) == size && !flags) {
                return decimal;
            }
        }
    }
}

/* The notation is that of float16: positional from 1e-4 to 1e3. */
PyObject *ho_code_to_text(const ho_dtype *dtype, uint16_t code) {
    const uint16_t bits = ho_widen_code(dtype, code), size = bits & 0x7fff;
    if (size > 0x7f80) {
        return PyUnicode_FromString("nan");
    }
    const char *sign = bits >> 15 ? "-" : "";
    if (size == 0 || size == 0x7f80) {
        return PyUnicode_FromFormat("%s%s", sign, size ? "inf" : "0.0");
    }
    int digits;
    const double decimal = shortest_decimal(dtype, size, &digits);
    if (decimal < 0) {
        return NULL;
    }
    char *text = decimal >= 1e-4 && decimal < 1e3
                     ? PyOS_double_to_string(decimal, 'g', 4, Py_DTSF_ADD_DOT_0, NULL)
                     : PyOS_double_to_string(decimal, 'e', digits - 1, 0, NULL);
    PyObject *result = text ? PyUnicode_FromFormat("%s%s", sign, text) : NULL;
    PyMem_Free(text);
    return result;
}

/* Reads the number at the start of the text, or leaves `*end` there and returns -1. NumPy calls the
 * two readers below without the GIL, and raises an error of its own when they fail. */
static int read_number(const char *text, char **end, void *element, PyArray_Descr *descr) {
    const ho_dtype *dtype = ho_dtype_of(descr);
    const PyGILState_STATE state = PyGILState_Ensure();
    double value = PyOS_string_to_double(text, end, NULL);
    int status = *end == text || PyErr_Occurred() ? -1 : 0;
    if (status == 0 && is_halfway(dtype, value)) {
        PyObject *digits = PyUnicode_FromStringAndSize(text, *end - text);
        status = digits ? break_tie_by_digits(digits, &value) : -1;
        Py_XDECREF(digits);
    }
    PyErr_Clear();
    PyGILState_Release(state);
    if (status == 0) {
        ho_store_code(dtype, element, ho_round_to_code(dtype, value, NULL),
                      PyDataType_ISBYTESWAPPED(descr));
    }
    return status;
}

int ho_read_from_string(char *text, void *element, char **end, PyArray_Descr *descr) {
    const int status = read_number(text + strspn(text, " \t\n\v\f\r"), end, element, descr);
    if (status < 0) {
        *end = text;
    }
    return status;
}

/* Whether the character can follow the text so far in a number, an "infinity" or a "nan". */
static bool continues_number(const char *text, size_t length, int character) {
    const int lower = Py_TOLOWER(character);
    if (character == '+' || character == '-') {
        return length == 0 || Py_TOLOWER(text[length - 1]) == 'e';
    }
    return lower && strchr("0123456789.einfatyn", lower);
}

/* Returns 1 for a number, 0 for anything else and EOF at the end, as fscanf does. */
int ho_read_from_file(FILE *file, void *element, char *Py_UNUSED(ignored), PyArray_Descr *descr) {
    char text[1024], *end;
    size_t length = 0;
    int character = getc(file);
    while (character != EOF && Py_ISSPACE(character)) {
        character = getc(file);
    }
    if (character == EOF) {
        return EOF;
    }
    while (character != EOF && continues_number(text, length, character)) {
        if (length + 1 == sizeof text) {
            return 0;
        }
        text[length++] = (char)character;
        character = getc(file);
    }
    (void)ungetc(character, file);
    text[length] = '\0';
    return read_number(text, &end, element, descr) == 0 && *end == '\0';
}
