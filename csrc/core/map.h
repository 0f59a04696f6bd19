/* The description of an elementwise halfops function. Operand 0 is its output. */
#ifndef HALFOPS_CORE_MAP_H
#define HALFOPS_CORE_MAP_H

#include "core/cast.h"
#include "core/classes.h"

enum { HO_MAP_OPERANDS = 3 };

typedef enum { HO_LOGADDEXP, HO_LOGADDEXP2, HO_CLASSIFY, HO_CAST } ho_map_kind;

typedef struct {
    ho_map_kind kind;
    ho_format formats[HO_MAP_OPERANDS]; /* HO_ABSENT for the second input of a unary function */
    ho_class which;                     /* for HO_CLASSIFY */
    ho_cast cast;                       /* for HO_CAST */
    /* An input that is a Python number: which one, or 0, and its bits. Its array is a 0-d one that
     * points here, in host memory. */
    int constant_input;
    uint32_t constant;
} ho_map;

/* A bit for the operand that is a constant, if any. */
HO_INLINE unsigned ho_map_constants(const ho_map *map) { return 1u << map->constant_input & ~1u; }

/* Whether the result depends on each element's index. */
HO_INLINE bool ho_map_is_random(const ho_map *map) {
    return map->kind == HO_CAST && map->cast.rounding == HO_STOCHASTIC;
}

#endif
