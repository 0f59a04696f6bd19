/* Preloaded, this refuses memory and threads to the code in one range of addresses. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

static atomic_uintptr_t low, high;
static atomic_long grants;

/* Grants `count` more requests from [start, end), and refuses all after them. */
void refuse_after(uintptr_t start, uintptr_t end, long count) {
    grants = count;
    low = start;
    high = end;
}

/* Returns whether any request was refused. */
bool stop_refusing(void) {
    high = 0;
    return grants < 0;
}

static bool refuses(void *caller) {
    return (uintptr_t)caller >= low && (uintptr_t)caller < high && grants-- <= 0;
}

#define FORWARD(function, refusal, ...)                                                            \
    static __typeof__(function) *next;                                                             \
    if (!next) {                                                                                   \
        next = dlsym(RTLD_NEXT, #function);                                                        \
    }                                                                                              \
    return refuses(__builtin_return_address(0)) ? refusal : next(__VA_ARGS__)

void *malloc(size_t size) { FORWARD(malloc, NULL, size); }
void *calloc(size_t count, size_t size) { FORWARD(calloc, NULL, count, size); }

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
    FORWARD(pthread_create, EAGAIN, thread, attributes, run, argument);
}
