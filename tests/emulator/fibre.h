/* Stacks that take turns on one thread, announced to AddressSanitizer. */
#ifndef HALFOPS_EMULATOR_FIBRE_H
#define HALFOPS_EMULATOR_FIBRE_H

#include <cstddef>
#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

class Fibre {
  public:
    /* Stands for the stack of whichever thread leaves it. */
    Fibre() = default;
    /* Runs `entry`, which never returns, at the first switch to it. */
    explicit Fibre(void (*entry)());

    /* Called on the running fibre. Returns when another switches back. */
    void switch_to(Fibre &next);

  private:
    static void start();
    void arrive();

    void (*entry_)() = nullptr;
    const void *stack_ = nullptr;
    size_t stack_bytes_ = 0;
    void *fake_stack_ = nullptr;
#if defined(__x86_64__)
    void **stack_pointer_ = nullptr;
#else
    ucontext_t context_;
#endif
};

} // namespace emulator

#endif
