/* What gpu/launch.h does, for host arrays, a chunk at a time. Each returns when the results are in
 * place. */
#ifndef HALFOPS_GPU_STAGED_H
#define HALFOPS_GPU_STAGED_H

#include "gpu/launch.h"

void ho_staged_reduce(ho_gpu_call *call, const ho_reduce_plan *plan);
void ho_staged_rows(ho_gpu_call *call, const ho_row_plan *plan);
void ho_staged_map(ho_gpu_call *call, const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS]);
void ho_staged_quantize(ho_gpu_call *call, const ho_quantize_plan *plan);
void ho_staged_dequantize(ho_gpu_call *call, const ho_quantize_plan *plan);
void ho_staged_steps(ho_gpu_call *call, const ho_step_job *jobs, int64_t count);

#endif
