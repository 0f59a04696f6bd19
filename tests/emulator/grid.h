/* Runs a kernel's grid on the calling thread, one CUDA thread at a time. */
#ifndef HALFOPS_EMULATOR_GRID_H
#define HALFOPS_EMULATOR_GRID_H

#include <cstddef>
#include <cstdint>

namespace emulator {

constexpr int BLOCK_THREADS = 256, MOST_WARP_LANES = 64;
/* Each vendor's library defines it, so that the kernels are compiled once for both. */
extern const int WARP_LANES;

/* Fills memory that nothing has written. It reads as NaN in every floating-point format. */
constexpr uint8_t POISON = 0xff;

struct Kernel {
    const char *name;
    size_t parameter_bytes;
    int resident_blocks;
    void (*run)(const void *parameters);
};

struct Registration {
    explicit Registration(const Kernel &kernel);
};

/* Null if no .cu file defines it. */
const Kernel *find_kernel(const char *name);

/* Not reentrant. `schedule` picks the order of blocks, warps and lanes: any nine consecutive values
 * give every pairing of forward, backward and scattered blocks with such threads. If `is_enough`
 * is true after a block, the rest are left out. Returns the number of blocks that ran. */
size_t run_grid(const Kernel &kernel, unsigned blocks, const void *parameters, uint64_t schedule,
                bool (*is_enough)() = nullptr);
constexpr uint64_t SCATTERED_BLOCKS = 2;

/* Changes each time that all the lanes of a warp have had their turn. */
extern uint64_t warp_round;

/* What a running kernel sees. */
struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;
void barrier(const char *file, int line);
uint64_t shuffle(uint64_t value, int distance, const char *file, int line);

} // namespace emulator

#endif
