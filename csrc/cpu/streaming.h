/* When an elementwise loop writes its output to a buffer, and copies that past the cache. A plain
 * store first fetches the line that it overwrites, which wastes up to 40% of a loop's traffic. */
#ifndef HALFOPS_CPU_STREAMING_H
#define HALFOPS_CPU_STREAMING_H

#include "runtime/dispatch.h"
#include "runtime/platform.h"

/* Short enough for reading and writing to overlap. */
enum { HO_STREAM_BLOCK_BYTES = 2048 };

/* `nanoseconds` is roughly what an element takes. It pays only if memory is the limit, the output
 * would not stay in the cache, and its pages exist: the system clears a new one in the cache. */
HO_INLINE bool ho_is_worth_streaming(const char *out, int64_t bytes, double nanoseconds) {
    return bytes >= 1 << 24 && nanoseconds < 0.3 && ho_cpu()->stream &&
           ho_is_resident(out + bytes / 2);
}

/* How many tasks have read several streams, and how many have written past the cache. Neither
 * changes a result, so only these can show a test that it happened. */
extern atomic_int_fast64_t ho_streamed_reads, ho_streamed_writes;

#endif
