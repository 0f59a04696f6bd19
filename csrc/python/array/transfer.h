/* Copies between the host and dense memory on a GPU, in pieces between which Ctrl-C can stop them.
 * Each returns 0, or -1 with an exception set. */
#ifndef HALFOPS_PYTHON_ARRAY_TRANSFER_H
#define HALFOPS_PYTHON_ARRAY_TRANSFER_H

#include "python/module.h"

#include "plan/array.h"

int ho_upload(int device, char *to, const ho_array *from);

/* Any stream may have been writing to memory that is `shared`. */
int ho_download(char *to, int device, const char *from, int64_t bytes, bool shared);

#endif
