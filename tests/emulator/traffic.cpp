#include "traffic.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unordered_map>
#include <vector>

namespace emulator {

namespace {

constexpr size_t SECTOR_BYTES = 32, ALIGNMENT = 256;
constexpr size_t ARENA_BYTES = size_t{1} << 40, SHADOW_CHUNK = 16 << 20, TABLE_BYTES = 1 << 20;

/* An array of up to half the first-level cache, such as a launch table, is loaded at most once by
 * each multiprocessor. No other reuse is credited. */
constexpr size_t CACHED_BYTES = 128 << 10;

/* Blocks are sampled until their threads have made this many accesses. */
constexpr size_t SAMPLE_ACCESSES = 40000;

struct {
    char *start;
    size_t used, poisoned;
    int poison_file;
    std::map<uintptr_t, size_t> cached; /* the bytes of each small array, by its end */
} arena;

void require(bool succeeded, const char *what) {
    if (!succeeded) {
        perror(what);
        abort();
    }
}

void open_arena() {
    void *const mapping = mmap(nullptr, ARENA_BYTES + SHADOW_CHUNK, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(mapping != MAP_FAILED, "CUDA emulator: mapping the memory for a survey");
    madvise(mapping, ARENA_BYTES, MADV_NOHUGEPAGE);
    arena.start = static_cast<char *>(mapping) + -uintptr_t(mapping) % SHADOW_CHUNK;
    const std::vector<uint8_t> poison(SHADOW_CHUNK, 0xf7);
    arena.poison_file = memfd_create("poison", MFD_CLOEXEC);
    require(write(arena.poison_file, poison.data(), SHADOW_CHUNK) == ssize_t{SHADOW_CHUNK},
            "CUDA emulator: writing the poison for a survey");
}

/* One chunk, mapped again and again, is the shadow of all of it. */
void poison_arena() {
    size_t scale, offset;
    __asan_get_shadow_mapping(&scale, &offset);
    for (; arena.poisoned < arena.used; arena.poisoned += SHADOW_CHUNK << scale) {
        const uintptr_t shadow = (uintptr_t(arena.start + arena.poisoned) >> scale) + offset;
        require(mmap(reinterpret_cast<void *>(shadow), SHADOW_CHUNK, PROT_READ,
                     MAP_SHARED | MAP_FIXED, arena.poison_file, 0) != MAP_FAILED,
                "CUDA emulator: poisoning the memory for a survey");
    }
}

struct Instruction {
    std::array<unsigned, MOST_WARP_LANES> visits{};
    std::vector<std::vector<uintptr_t>> sectors{}; /* for each visit, each of them once */
};

struct Tally {
    uint64_t round = 0;
    std::unordered_map<const void *, Instruction> instructions; /* of this round */
    size_t accesses = 0, loads = 0, stores = 0;
    std::map<uintptr_t, size_t> cached_loads; /* by the array's end */

    void count(uintptr_t sector, bool is_store) {
        const uintptr_t address = sector * SECTOR_BYTES;
        const auto array = arena.cached.upper_bound(address);
        if (is_store) {
            stores++;
        } else if (array != arena.cached.end() && array->first - array->second <= address) {
            cached_loads[array->first]++;
        } else {
            loads++;
        }
    }

    void add(const void *site, uintptr_t address, size_t bytes, bool is_store) {
        if (round != warp_round) {
            round = warp_round;
            instructions.clear();
        }
        accesses++;
        Instruction &instruction = instructions[site];
        const unsigned visit = instruction.visits[threadIdx.x % WARP_LANES]++;
        if (visit == instruction.sectors.size()) {
            instruction.sectors.emplace_back().reserve(WARP_LANES);
        }
        std::vector<uintptr_t> &touched = instruction.sectors[visit];
        for (uintptr_t sector = address / SECTOR_BYTES; sector * SECTOR_BYTES < address + bytes;
             sector++) {
            if (std::find(touched.rbegin(), touched.rend(), sector) == touched.rend()) {
                touched.push_back(sector);
                count(sector, is_store);
            }
        }
    }
};

Tally *tally; /* Null outside a survey. */

void report(const void *site, void *address, size_t bytes, bool is_store) {
    if (tally && is_surveyed(address)) {
        tally->add(site, uintptr_t(address), bytes, is_store);
        return;
    }
    void *const frame = __builtin_frame_address(0);
    __asan_report_error(const_cast<void *>(site), frame, frame, address, is_store, bytes);
    abort();
}

} // namespace

char *allocate_surveyed(size_t bytes) {
    if (!arena.start) {
        open_arena();
    }
    if (bytes > ARENA_BYTES - arena.used) {
        return nullptr;
    }
    char *const memory = arena.start + arena.used;
    arena.used += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    poison_arena();
    if (bytes <= CACHED_BYTES) {
        arena.cached[uintptr_t(memory + bytes)] = bytes;
    }
    return memory;
}

bool is_surveyed(const void *memory) {
    return uintptr_t(memory) - uintptr_t(arena.start) < arena.used;
}

/* Not by memcpy, which AddressSanitizer would stop. */
void copy_surveyed(void *to, const void *from, size_t bytes) {
    for (size_t i = 0; bytes <= TABLE_BYTES && i < bytes; i++) {
        static_cast<volatile char *>(to)[i] = static_cast<const char *>(from)[i];
    }
}

Traffic survey_grid(const Kernel &kernel, unsigned blocks, const void *parameters,
                    int multiprocessors) {
    Tally sample;
    tally = &sample;
    const size_t sampled = run_grid(kernel, blocks, parameters, SCATTERED_BLOCKS,
                                    [] { return tally->accesses >= SAMPLE_ACCESSES; });
    tally = nullptr;
    const double scale = double(blocks) / double(sampled);
    double loads = double(sample.loads) * scale;
    for (const auto &[end, count] : sample.cached_loads) {
        const size_t sectors = (arena.cached[end] + SECTOR_BYTES - 1) / SECTOR_BYTES;
        loads += std::min(double(count) * scale, double(sectors * multiprocessors));
    }
    return {kernel.name, blocks, static_cast<long long>(sampled), loads,
            double(sample.stores) * scale};
}

} // namespace emulator

/* What the kernels' checks call. These are hidden, and so stand in only within this library. */
#define REPORT(name, parameters, bytes, is_store)                                                  \
    extern "C" void __asan_report_##name##_noabort parameters {                                    \
        emulator::report(__builtin_return_address(0), address, bytes, is_store);                   \
    }
#define REPORTS(suffix, parameters, bytes)                                                         \
    REPORT(load##suffix, parameters, bytes, false) REPORT(store##suffix, parameters, bytes, true)
REPORTS(1, (void *address), 1)
REPORTS(2, (void *address), 2)
REPORTS(4, (void *address), 4)
REPORTS(8, (void *address), 8)
REPORTS(16, (void *address), 16)
REPORTS(_n, (void *address, size_t bytes), bytes)
