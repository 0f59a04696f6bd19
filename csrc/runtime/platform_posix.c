/* Threads, clocks and shared libraries on Linux and macOS. */
#define _GNU_SOURCE
#include "runtime/platform.h"

#if !defined(_WIN32)
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void ho_mutex_init(ho_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void ho_mutex_lock(ho_mutex *mutex) { pthread_mutex_lock(mutex); }
void ho_mutex_unlock(ho_mutex *mutex) { pthread_mutex_unlock(mutex); }
void ho_condition_init(ho_condition *condition) { pthread_cond_init(condition, NULL); }
void ho_condition_wake_all(ho_condition *condition) { pthread_cond_broadcast(condition); }
void ho_condition_wait(ho_condition *condition, ho_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

bool ho_thread_start(void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) {
        return false;
    }
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, HO_THREAD_STACK_BYTES);
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    const bool started = pthread_create(&thread, &attributes, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

void ho_thread_yield(void) { sched_yield(); }

void ho_on_fork_in_child(void (*handler)(void)) { pthread_atfork(NULL, NULL, handler); }

int ho_usable_cores(void) {
#if defined(__linux__)
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        return CPU_COUNT(&allowed);
    }
#endif
    return (int)ho_max(1, sysconf(_SC_NPROCESSORS_ONLN));
}

int64_t ho_monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

bool ho_is_resident(const void *address) {
    const char *page =
        (const char *)address - (uintptr_t)address % (uintptr_t)sysconf(_SC_PAGESIZE);
    unsigned char state = 0;
    return mincore((void *)page, 1, (void *)&state) == 0 && (state & 1);
}

void *ho_library_open(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }
void *ho_library_loaded(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }
void *ho_library_symbol(void *library, const char *name) { return dlsym(library, name); }
#endif
