#include "loops/sort.h"

#include <stdlib.h>

#include "cpu/count.h"

/* Up to the first count a sort inserts; from the second on, counting beats two radix passes. */
enum { INSERTION_LIMIT = 40, COUNTING_START = 1 << 15, PATTERNS = 1 << 16 };

static void insertion_argsort(const uint16_t *values, intptr_t *indices, int64_t count,
                              bool descending) {
    uint16_t keys[INSERTION_LIMIT];
    for (int64_t i = 0; i < count; i++) {
        const intptr_t index = indices[i];
        const uint16_t key = ho_order_key(values[index], descending);
        int64_t place = i;
        for (; place > 0 && keys[place - 1] > key; place--) {
            keys[place] = keys[place - 1];
            indices[place] = indices[place - 1];
        }
        keys[place] = key;
        indices[place] = index;
    }
}

/* Where each value of the keys' low and high bytes starts in the order of that byte. */
static void find_starts(const uint16_t *values, int64_t count, bool descending,
                        int64_t starts[2][256]) {
    memset(starts, 0, 2 * sizeof starts[0]);
    for (int64_t i = 0; i < count; i++) {
        const uint16_t key = ho_order_key(values[i], descending);
        starts[0][key & 0xff]++;
        starts[1][key >> 8]++;
    }
    for (int byte = 0; byte < 2; byte++) {
        int64_t total = 0;
        for (int digit = 0; digit < 256; digit++) {
            const int64_t number = starts[byte][digit];
            starts[byte][digit] = total;
            total += number;
        }
    }
}

static bool radix_sort(uint16_t *values, int64_t count, bool descending) {
    uint16_t *spare = calloc((size_t)count, sizeof *spare);
    if (!spare) {
        return false;
    }
    int64_t starts[2][256];
    find_starts(values, count, descending, starts);
    for (int64_t i = 0; i < count; i++) {
        spare[starts[0][ho_order_key(values[i], descending) & 0xff]++] = values[i];
    }
    for (int64_t i = 0; i < count; i++) {
        values[starts[1][ho_order_key(spare[i], descending) >> 8]++] = spare[i];
    }
    free(spare);
    return true;
}

/* Writes out the counted values from `first` to `last`, in steps of 1 or -1. */
static uint16_t *write_run(uint16_t *out, const uint32_t *counts, int first, int last) {
    const int step = first < last ? 1 : -1;
    for (int bits = first; bits != last + step; bits += step) {
        const uint32_t count = counts[bits];
        for (size_t i = 0; i < count; i++) {
            out[i] = (uint16_t)bits;
        }
        out += count;
    }
    return out;
}

/* Not stable: it groups the zeros by sign and the NaNs by payload. */
static bool counting_sort(uint16_t *values, int64_t count, bool descending) {
    uint32_t *counts = calloc(PATTERNS, sizeof *counts);
    if (!counts) {
        return false;
    }
    ho_count_codes(counts, values, count, sizeof *values);
    const int first_sign = descending ? 0 : 0x8000, second_sign = first_sign ^ 0x8000;
    values = write_run(values, counts, first_sign | 0x7f80, first_sign);
    values = write_run(values, counts, second_sign, second_sign | 0x7f80);
    values = write_run(values, counts, 0x7f81, 0x7fff);
    write_run(values, counts, 0xff81, 0xffff);
    free(counts);
    return true;
}

bool ho_sort(uint16_t *values, int64_t count, bool descending, bool stable) {
    if (count > INSERTION_LIMIT) {
        return !stable && count >= COUNTING_START && count <= UINT32_MAX
                   ? counting_sort(values, count, descending)
                   : radix_sort(values, count, descending);
    }
    uint16_t unsorted[INSERTION_LIMIT];
    intptr_t indices[INSERTION_LIMIT];
    for (int64_t i = 0; i < count; i++) {
        unsorted[i] = values[i];
        indices[i] = i;
    }
    insertion_argsort(values, indices, count, descending);
    for (int64_t i = 0; i < count; i++) {
        values[i] = unsorted[indices[i]];
    }
    return true;
}

bool ho_argsort(const uint16_t *values, intptr_t *indices, int64_t count, bool descending) {
    if (count <= INSERTION_LIMIT) {
        insertion_argsort(values, indices, count, descending);
        return true;
    }
    /* An index, with its key's high byte below it: the second pass need not look the value up. */
    uint64_t *spare = calloc((size_t)count, sizeof *spare);
    if (!spare) {
        return false;
    }
    int64_t starts[2][256];
    find_starts(values, count, descending, starts);
    for (int64_t i = 0; i < count; i++) {
        const uint16_t key = ho_order_key(values[indices[i]], descending);
        spare[starts[0][key & 0xff]++] = (uint64_t)indices[i] << 8 | key >> 8;
    }
    for (int64_t i = 0; i < count; i++) {
        indices[starts[1][spare[i] & 0xff]++] = (intptr_t)(spare[i] >> 8);
    }
    free(spare);
    return true;
}

/* The largest key, signed so that the loop vectorises on every instruction set. */
HO_INLINE int16_t largest_key(const uint16_t *values, int64_t count, bool descending) {
    const int16_t reverse = descending ? -1 : 0;
    int16_t largest = INT16_MIN, largest_size = 0;
    for (int64_t i = 0; i < count; i++) {
        const int16_t size = (int16_t)(values[i] & 0x7fff);
        const int16_t flip = (int16_t)((int16_t)values[i] >> 15 ^ reverse);
        const int16_t key = (int16_t)((size ^ flip) - flip);
        largest = (int16_t)(key > largest ? key : largest);
        largest_size = (int16_t)(size > largest_size ? size : largest_size);
    }
    return (int16_t)(largest_size > 0x7f80 ? INT16_MAX : largest);
}

int64_t ho_find_extreme(const uint16_t *values, int64_t count, bool smallest) {
    enum { FEW = 32, BLOCK = 512 };
    int16_t best = INT16_MIN;
    int64_t index = 0;
    if (count <= FEW) {
        /* The index rides below the key, so that no branch depends on the values. */
        int32_t both = INT32_MIN;
        for (int32_t i = 0; i < count; i++) {
            const int32_t next = largest_key(values + i, 1, smallest) * FEW + (FEW - 1 - i);
            both = next > both ? next : both;
        }
        return count > 0 ? FEW - 1 - (both & (FEW - 1)) : 0;
    }
    for (int64_t start = 0; start < count && best != INT16_MAX; start += BLOCK) {
        const int16_t key = largest_key(values + start, ho_min(BLOCK, count - start), smallest);
        if (key > best) {
            best = key;
            index = start;
        }
    }
    while (index + 1 < count && largest_key(values + index, 1, smallest) != best) {
        index++;
    }
    return index;
}
