/* Each lane runs until it shuffles, meets a barrier or returns, and each warp until it meets a
 * barrier or returns. So one warp gets as far ahead of the others as the barriers allow, and a
 * missing one gives a wrong result. A thread holds a fibre only while it waits. */
#include "grid.h"

#include "fibre.h"

#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

/* The build moves the kernels' static variables, which are their shared memory, to this section. */
extern "C" char __start_shared_memory[], __stop_shared_memory[];

namespace emulator {

Index threadIdx, blockIdx, gridDim;
uint64_t warp_round;

namespace {

const int WARPS = BLOCK_THREADS / WARP_LANES;

enum Stop { RETURN, BARRIER, SHUFFLE };

struct Thread {
    Stop stop;
    const char *file;
    int line;
    Fibre *fibre; /* Null unless it waits. */
    uint64_t offered, published;
};

struct {
    const Kernel *kernel;
    const void *parameters;
    bool (*is_enough)();
    std::vector<unsigned> blocks, warps, lanes; /* In the order of their turns. */
    size_t block_turn, warp_turn, lane_turn;
} grid;

Thread threads[BLOCK_THREADS];
Fibre host, *running = &host;
std::vector<Fibre *> idle;

std::map<std::string, Kernel> &kernels() {
    static auto &registered = *new std::map<std::string, Kernel>;
    return registered;
}

[[noreturn]] void fail(const std::string &problem) {
    fprintf(stderr, "CUDA emulator: in block %u of %s, %s\n", blockIdx.x, grid.kernel->name,
            problem.c_str());
    abort();
}

std::string describe(const Thread &thread) {
    const std::string name = "thread " + std::to_string(&thread - threads);
    if (thread.stop == RETURN) {
        return name + " has returned";
    }
    return name + (thread.stop == BARRIER ? " is at the barrier in " : " is at the shuffle in ") +
           thread.file + ":" + std::to_string(thread.line);
}

/* Where `count` threads, `step` apart, have all stopped. */
Stop common_stop(const Thread *first, int count, int step) {
    for (int i = 1; i < count; i++) {
        const Thread &other = first[i * step];
        if (other.stop != first->stop || other.line != first->line || other.file != first->file) {
            fail("threads diverged: " + describe(*first) + ", but " + describe(other));
        }
    }
    return first->stop;
}

/* After every lane of a warp has had its turn. False at the end of the grid. */
bool start_next_round() {
    Thread *const warp = threads + grid.warps[grid.warp_turn] * WARP_LANES;
    grid.lane_turn = 0;
    warp_round++;
    if (common_stop(warp, WARP_LANES, 1) == SHUFFLE) {
        std::for_each(warp, warp + WARP_LANES, [](Thread &lane) { lane.published = lane.offered; });
    } else if (++grid.warp_turn == grid.warps.size()) {
        grid.warp_turn = 0;
        if (common_stop(threads, WARPS, WARP_LANES) == RETURN) {
            return ++grid.block_turn < grid.blocks.size() && !(grid.is_enough && grid.is_enough());
        }
    }
    return true;
}

/* Gives the next thread its turn. Returns the fibre to resume, or null if the thread is new. */
Fibre *next_turn() {
    if (grid.lane_turn == grid.lanes.size() && !start_next_round()) {
        return &host;
    }
    blockIdx.x = grid.blocks[grid.block_turn];
    threadIdx.x = grid.warps[grid.warp_turn] * WARP_LANES + grid.lanes[grid.lane_turn++];
    return threads[threadIdx.x].fibre;
}

void resume(Fibre *next) {
    Fibre *const previous = running;
    running = next;
    previous->switch_to(*next);
}

/* The life of a fibre: it runs new threads until the turn goes to one that has a fibre. */
void run_threads() {
    for (;;) {
        grid.kernel->run(grid.parameters);
        Thread &thread = threads[threadIdx.x];
        thread = {RETURN, nullptr, 0, nullptr, 0, thread.published};
        if (Fibre *const next = next_turn()) {
            idle.push_back(running);
            resume(next);
        }
    }
}

void yield() {
    Fibre *next = next_turn();
    if (!next && idle.empty()) {
        next = new Fibre(run_threads);
    } else if (!next) {
        next = idle.back();
        idle.pop_back();
    }
    resume(next);
}

void wait(Stop stop, const char *file, int line, uint64_t offered) {
    Thread &thread = threads[threadIdx.x];
    thread = {stop, file, line, running, offered, thread.published};
    yield();
}

void arrange(std::vector<unsigned> &order, unsigned count, uint64_t way, std::minstd_rand &random) {
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    if (way % 3 == 1) {
        std::reverse(order.begin(), order.end());
    } else if (way % 3 == 2) {
        std::shuffle(order.begin(), order.end(), random);
    }
}

/* Not by memset, which AddressSanitizer would stop at the red zones between the arrays. */
void poison_shared_memory() {
    using Words = uint64_t __attribute__((vector_size(32), aligned(1)));
    for (char *at = __start_shared_memory; at + sizeof(Words) <= __stop_shared_memory;
         at += sizeof(Words)) {
        *reinterpret_cast<volatile Words *>(at) = Words{} + 0x0101010101010101u * POISON;
    }
}

} // namespace

Registration::Registration(const Kernel &kernel) {
    if (!kernels().emplace(kernel.name, kernel).second) {
        fprintf(stderr, "CUDA emulator: two kernels are named %s\n", kernel.name);
        abort();
    }
}

const Kernel *find_kernel(const char *name) {
    const auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

size_t run_grid(const Kernel &kernel, unsigned blocks, const void *parameters, uint64_t schedule,
                bool (*is_enough)()) {
    std::minstd_rand random(schedule + 1);
    arrange(grid.blocks, blocks, schedule + schedule / 3, random);
    arrange(grid.warps, WARPS, schedule, random);
    arrange(grid.lanes, WARP_LANES, schedule, random);
    grid.kernel = &kernel;
    grid.parameters = parameters;
    grid.is_enough = is_enough;
    grid.block_turn = grid.warp_turn = grid.lane_turn = 0;
    gridDim.x = blocks;
    poison_shared_memory();

    /* A GPU neither sees the host's flush-to-zero mode nor raises its flags. */
    fenv_t environment;
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
    yield();
    fesetenv(&environment);
    return grid.block_turn;
}

void barrier(const char *file, int line) { wait(BARRIER, file, line, 0); }

uint64_t shuffle(uint64_t value, int distance, const char *file, int line) {
    if (distance < 0 || distance >= WARP_LANES) {
        fail("a shuffle reaches outside its warp");
    }
    wait(SHUFFLE, file, line, value);
    return threads[threadIdx.x ^ distance].published;
}

} // namespace emulator
