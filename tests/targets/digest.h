/* Inputs that are the same on every machine, and digests of results. */
#ifndef HALFOPS_TESTS_DIGEST_H
#define HALFOPS_TESTS_DIGEST_H

#include "core/formats.h"

/* What an array is filled with. The mixtures let one unusual lane sit among ordinary ones. */
typedef enum { MODERATE, NARROW, ANY_BITS, EDGES, FEW_EDGES, MANY_EDGES, FLAVOURS } flavour;

uint32_t draw_below(uint32_t limit);
void fill(void *to, ho_format format, int64_t count, flavour kind);

void digest_word(uint64_t word);
/* All NaNs of a floating-point format count as one value. */
void digest_array(const void *from, ho_format format, int64_t count);

/* Prints the digest under this name, and starts both it and the inputs afresh. */
void report(const char *name);

/* Reports on each operation of the vocabulary that lanes.c was compiled with. */
void report_lanes(void);

#endif
