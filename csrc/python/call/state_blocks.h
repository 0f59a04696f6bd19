/* The arrays of an 8-bit optimizer state, as arguments. */
#ifndef HALFOPS_PYTHON_CALL_STATE_BLOCKS_H
#define HALFOPS_PYTHON_CALL_STATE_BLOCKS_H

#include "python/call/call.h"

/* Refuses an int8 operand that is not the blocks of such a parameter. Returns 0 or -1. */
int ho_require_state_blocks(ho_operand *operand, const ho_array *param);

#endif
