#include "cpu/streaming.h"

atomic_int_fast64_t ho_streamed_reads, ho_streamed_writes;
