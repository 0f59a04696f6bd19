/* Two ways to keep memory busier from one core, each used only on the processors where it was
 * measured to win. Neither changes a result.
 *
 * A reduction reads several distant places in turns: on Zen 3 that is half as fast again, and on
 * Zen 4, Zen 5 and Skylake slower. An elementwise loop writes to a buffer, and copies that past the
 * cache: a plain store first fetches the line that it overwrites, which wastes up to 40% of the
 * traffic. */
#ifndef HALFOPS_CPU_STREAMING_H
#define HALFOPS_CPU_STREAMING_H

#include "runtime/dispatch.h"
#include "runtime/platform.h"

typedef struct {
    atomic_bool enabled;
    atomic_int_fast64_t tasks; /* that have used it, which only this can show a test */
} ho_streaming;
extern ho_streaming ho_streamed_reads, ho_streamed_writes;

/* Call once, to choose for this processor. */
void ho_streaming_init(void);

HO_INLINE void ho_count_streamed_task(ho_streaming *way) {
    atomic_fetch_add_explicit(&way->tasks, 1, memory_order_relaxed);
}

/* Short enough for reading and writing to overlap. */
enum { HO_STREAM_BLOCK_BYTES = 2048 };

/* `nanoseconds` is roughly what an element takes. It pays only if memory is the limit, the output
 * would not stay in the cache, and its pages exist: the system clears a new one in the cache. */
HO_INLINE bool ho_is_worth_streaming(const char *out, int64_t bytes, double nanoseconds) {
    return bytes >= 1 << 24 && nanoseconds < 0.3 && ho_streamed_writes.enabled &&
           ho_cpu()->stream && ho_is_resident(out + bytes / 2);
}

#endif
