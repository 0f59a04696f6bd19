/* The elementwise halfops functions on the CPU. */
#ifndef HALFOPS_CPU_MAP_H
#define HALFOPS_CPU_MAP_H

#include "core/map.h"
#include "plan/array.h"

/* arrays[0] is the output, which is not empty. False if `interrupted` stopped the work. */
bool ho_cpu_map(const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS],
                bool (*interrupted)(void));

#endif
