/* Threads, clocks and shared libraries on Windows. */
#include "runtime/platform.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <stdlib.h>
#include <windows.h>

_Static_assert(sizeof(ho_mutex) == sizeof(SRWLOCK), "ho_mutex must hold an SRWLOCK");
_Static_assert(sizeof(ho_condition) == sizeof(CONDITION_VARIABLE),
               "ho_condition must hold a CONDITION_VARIABLE");

void ho_mutex_init(ho_mutex *mutex) { InitializeSRWLock((SRWLOCK *)mutex); }
void ho_mutex_lock(ho_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void ho_mutex_unlock(ho_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }
void ho_condition_init(ho_condition *condition) {
    InitializeConditionVariable((CONDITION_VARIABLE *)condition);
}
void ho_condition_wake_all(ho_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}
void ho_condition_wait(ho_condition *condition, ho_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

/* The new thread owns it. */
typedef struct {
    void *(*run)(void *);
    void *argument;
} thread_body;

static unsigned __stdcall run_thread(void *owned) {
    const thread_body body = *(thread_body *)owned;
    free(owned);
    body.run(body.argument);
    return 0;
}

bool ho_thread_start(void *(*run)(void *), void *argument) {
    thread_body *body = malloc(sizeof *body);
    if (!body) {
        return false;
    }
    *body = (thread_body){run, argument};
    const uintptr_t thread = _beginthreadex(NULL, HO_THREAD_STACK_BYTES, run_thread, body,
                                            STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!thread) {
        free(body);
        return false;
    }
    CloseHandle((HANDLE)thread);
    return true;
}

void ho_thread_yield(void) { SwitchToThread(); }

/* Windows has no fork. */
void ho_on_fork_in_child(void (*handler)(void)) { (void)handler; }

/* The mask is empty when the process spans several groups of 64 processors. */
int ho_usable_cores(void) {
    DWORD_PTR allowed, present;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) && allowed) {
        return __builtin_popcountll(allowed);
    }
    return (int)ho_max(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

int64_t ho_monotonic_ns(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    const int64_t ticks = now.QuadPart, per_second = frequency.QuadPart;
    return ticks / per_second * 1000000000 + ticks % per_second * 1000000000 / per_second;
}

bool ho_is_resident(const void *address) {
    (void)address;
    return false;
}

/* The driver is a system library, so the current directory and PATH are not searched. */
void *ho_library_open(const char *name) {
    return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);
}
void *ho_library_loaded(const char *name) { return GetModuleHandleA(name); }
void *ho_library_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}
#endif
