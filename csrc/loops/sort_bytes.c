#include "loops/sort_bytes.h"

#include <stdlib.h>

/* Up to FEW elements, counting those that precede each costs less than a table of all ranks. */
enum { RANKS = 256, FEW = 16 };

/* Where each element belongs, for up to FEW. */
static void find_places(const uint8_t *keys, int64_t count, uint8_t *places) {
    for (int64_t i = 0; i < count; i++) {
        places[i] = 0;
        for (int64_t j = 0; j < count; j++) {
            places[i] += keys[j] < keys[i] + (j < i);
        }
    }
}

/* From the number of each rank to where it starts. */
static void accumulate(int64_t starts[RANKS]) {
    for (int64_t rank = 0, total = 0; rank < RANKS; rank++) {
        total += starts[rank];
        starts[rank] = total - starts[rank];
    }
}

bool ho_sort_bytes(uint8_t *codes, int64_t count, const uint8_t *ranks) {
    if (count <= FEW) {
        uint8_t given[FEW], keys[FEW] = {0}, places[FEW];
        for (int64_t i = 0; i < count; i++) {
            keys[i] = ranks[given[i] = codes[i]];
        }
        find_places(keys, count, places);
        for (int64_t i = 0; i < count; i++) {
            codes[places[i]] = given[i];
        }
        return true;
    }
    uint8_t *given = malloc((size_t)count);
    if (!given) {
        return false;
    }
    int64_t starts[RANKS] = {0};
    for (int64_t i = 0; i < count; i++) {
        starts[ranks[given[i] = codes[i]]]++;
    }
    accumulate(starts);
    for (int64_t i = 0; i < count; i++) {
        codes[starts[ranks[given[i]]]++] = given[i];
    }
    free(given);
    return true;
}

bool ho_argsort_bytes(const uint8_t *codes, intptr_t *indices, int64_t count,
                      const uint8_t *ranks) {
    if (count <= FEW) {
        intptr_t given[FEW];
        uint8_t keys[FEW] = {0}, places[FEW];
        for (int64_t i = 0; i < count; i++) {
            keys[i] = ranks[codes[given[i] = indices[i]]];
        }
        find_places(keys, count, places);
        for (int64_t i = 0; i < count; i++) {
            indices[places[i]] = given[i];
        }
        return true;
    }
    /* An index with its rank below it. Another thread may write to the codes meanwhile, so each is
     * read once. */
    uint64_t *given = calloc((size_t)count, sizeof *given);
    if (!given) {
        return false;
    }
    int64_t starts[RANKS] = {0};
    for (int64_t i = 0; i < count; i++) {
        const uint8_t rank = ranks[codes[indices[i]]];
        given[i] = (uint64_t)indices[i] << 8 | rank;
        starts[rank]++;
    }
    accumulate(starts);
    for (int64_t i = 0; i < count; i++) {
        indices[starts[given[i] & 0xff]++] = (intptr_t)(given[i] >> 8);
    }
    free(given);
    return true;
}

int64_t ho_find_last_rank(const uint8_t *codes, int64_t count, const uint8_t *ranks) {
    int64_t index = 0;
    uint8_t best = ranks[codes[0]];
    for (int64_t i = 1; i < count && best < RANKS - 1; i++) {
        if (HO_UNLIKELY(ranks[codes[i]] > best)) {
            best = ranks[codes[index = i]];
        }
    }
    return index;
}
