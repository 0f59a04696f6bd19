#include "fibre.h"

#include <cstdlib>
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#if defined(__x86_64__)
/* swapcontext makes a system call for the signal mask, and a reduction switches thousands of times
 * in each block. This keeps only the registers that a callee must preserve. */
constexpr int SAVED_REGISTERS = 6;
extern "C" void swap_stacks(void ***save, void **load);
asm(R"(
    .pushsection .text
    .type swap_stacks, @function
swap_stacks:
    .irp r, rbp, rbx, r12, r13, r14, r15
    push %\r
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp r, r15, r14, r13, r12, rbx, rbp
    pop %\r
    .endr
    ret
    .popsection
)");
#endif

namespace emulator {

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
static Fibre *leaving, *arriving;

Fibre::Fibre(void (*entry)()) : entry_(entry), stack_bytes_(STACK_BYTES) {
    char *const mapping = static_cast<char *>(
        mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapping == MAP_FAILED ||
        mprotect(mapping + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE)) {
        abort();
    }
    char *const stack = mapping + GUARD_BYTES;
    stack_ = stack;
#if defined(__x86_64__)
    /* Staggered, or the busy ends of all the stacks would share a few cache sets. */
    static unsigned created;
    void **top = reinterpret_cast<void **>(stack + STACK_BYTES - created++ % 64 * 576);
    *--top = nullptr; /* The return address of start(), which also aligns its frame. */
    *--top = reinterpret_cast<void *>(start);
    stack_pointer_ = top - SAVED_REGISTERS;
#else
    getcontext(&context_);
    context_.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&context_, start, 0);
#endif
}

void Fibre::start() {
    arriving->arrive();
    arriving->entry_();
}

void Fibre::arrive() {
    __sanitizer_finish_switch_fiber(fake_stack_, &leaving->stack_, &leaving->stack_bytes_);
}

void Fibre::switch_to(Fibre &next) {
    leaving = this;
    arriving = &next;
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#if defined(__x86_64__)
    swap_stacks(&stack_pointer_, next.stack_pointer_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive();
}

} // namespace emulator
