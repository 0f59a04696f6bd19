#include "cpu/map.h"

#include "cpu/streaming.h"
#include "cpu/walk.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

/* A streamed task ends with a wait for its stores, so it is longer. */
enum { TASK = 1 << 14, STREAMED_TASK = 1 << 17, WIDENED = 512 };

static void logaddexp_block(const ho_map *map, const ho_block *block) {
    const ho_kernels *cpu = ho_cpu();
    const ho_format format = map->formats[0];
    const ho_binary_kernel kernel =
        (map->kind == HO_LOGADDEXP ? cpu->logaddexp : cpu->logaddexp2)[format];
    if (map->formats[1] == map->formats[2]) {
        kernel(block->data[1], block->data[2], block->data[0], block->count);
        return;
    }
    /* Operands of two formats meet in float32. */
    float wide[2][WIDENED];
    for (int64_t i = 0; i < block->count; i += WIDENED) {
        const int64_t count = ho_min(WIDENED, block->count - i);
        for (int k = 1; k <= 2; k++) {
            char *narrow = block->data[k] + i * ho_format_size(map->formats[k]);
            ho_convert(HO_F32, wide[k - 1], map->formats[k], narrow, count);
        }
        kernel(wide[0], wide[1], block->data[0] + i * sizeof(float), count);
    }
}

static void map_block(const ho_block *block, const void *context) {
    const ho_map *map = context;
    switch (map->kind) {
    case HO_CLASSIFY:
        ho_cpu()->classify[map->formats[1]](block->data[1], block->data[0], block->count,
                                            map->which);
        break;
    case HO_CAST: ho_cpu()->cast(&map->cast, block); break;
    case HO_LOGADDEXP:
    case HO_LOGADDEXP2: logaddexp_block(map, block);
    }
}

/* For a function other than the cast, with an input that is narrow. */
static void widen_and_map_block(const ho_block *block, const void *context) {
    const ho_map *map = context;
    _Alignas(64) uint16_t halves[HO_MAP_OPERANDS][4 * WIDENED];
    ho_map widened = *map;
    for (int64_t i = 0; i < block->count; i += (int64_t)HO_COUNT_OF(halves[0])) {
        ho_block part = *block;
        part.count = ho_min(HO_COUNT_OF(halves[0]), block->count - i);
        for (int k = 0; k < HO_MAP_OPERANDS && map->formats[k] != HO_ABSENT; k++) {
            part.data[k] = block->data[k] + i * ho_format_size(map->formats[k]);
            if (ho_is_narrow(map->formats[k])) {
                ho_convert(HO_BF16, halves[k], map->formats[k], part.data[k], part.count);
                part.data[k] = (char *)halves[k];
                widened.formats[k] = HO_BF16;
            }
        }
        map_block(&part, &widened);
    }
}

typedef struct {
    ho_visitor visitor;
    int64_t task_size;
    ho_walk walk;
} map_job;

static unsigned map_task(void *context, int64_t task) {
    const map_job *job = context;
    const int64_t end = ho_min((task + 1) * job->task_size, job->walk.count);
    ho_walk_range(&job->walk, task * job->task_size, end, &job->visitor);
    return 0;
}

bool ho_cpu_map(const ho_map *map, const ho_array arrays[HO_MAP_OPERANDS],
                bool (*interrupted)(void)) {
    map_job job;
    ho_walk_plan(&job.walk, arrays, HO_MAP_OPERANDS,
                 ho_map_is_random(map) ? HO_INDEXED : HO_ANY_ORDER);
    const bool narrow = ho_is_narrow(map->formats[0]) || ho_is_narrow(map->formats[1]) ||
                        ho_is_narrow(map->formats[2]);
    const double each = (map->kind == HO_CLASSIFY ? 0.05
                         : map->kind == HO_CAST   ? 0.15
                                                  : 1) +
                        (narrow ? 0.15 : 0);
    const ho_array *out = &arrays[0];
    const bool streamed =
        job.walk.dense == job.walk.present && !out->swapped && out->data != arrays[1].data &&
        ho_is_worth_streaming(out->data, job.walk.count * ho_format_size(out->format), each);
    job.visitor = (ho_visitor){narrow && map->kind != HO_CAST ? widen_and_map_block : map_block,
                               map, .reads = ~1u, .writes = 1, .streamed = streamed};
    job.task_size = streamed ? STREAMED_TASK : TASK;
    const ho_work work = {map_task, &job, ho_ceil_div(job.walk.count, job.task_size),
                          each * (double)job.walk.count, interrupted};
    return !(ho_parallel(&work) & HO_INTERRUPTED);
}
