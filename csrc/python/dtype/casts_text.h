/* Casts between bfloat16 and str, bytes and StringDType. */
#ifndef HALFOPS_PYTHON_DTYPE_CASTS_TEXT_H
#define HALFOPS_PYTHON_DTYPE_CASTS_TEXT_H

#include "python/module.h"

PyArrayMethod_ResolveDescriptors ho_resolve_to_text, ho_resolve_from_text;
PyArrayMethod_StridedLoop ho_cast_to_text, ho_cast_from_text;

#endif
