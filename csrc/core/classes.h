/* isnan, isinf and isfinite, as ranges of the bits below the sign. */
#ifndef HALFOPS_CORE_CLASSES_H
#define HALFOPS_CORE_CLASSES_H

#include "core/formats.h"

typedef enum { HO_IS_NAN, HO_IS_INF, HO_IS_FINITE } ho_class;

/* A value is in the class if its magnitude's bits, less `first`, are under `count`, unsigned. */
typedef struct {
    uint32_t first, count;
} ho_bit_range;

HO_INLINE ho_bit_range ho_class_range(ho_class which, ho_format format) {
    const uint32_t infinity = ho_infinity_bits(format), largest = ho_sign_bit(format) - 1;
    ho_bit_range range = {0, infinity};
    if (which != HO_IS_FINITE) {
        range.first = which == HO_IS_INF ? infinity : infinity + 1;
        range.count = which == HO_IS_INF ? 1 : largest - infinity;
    }
    return range;
}

HO_INLINE bool ho_is_in_range(ho_bit_range range, uint32_t magnitude) {
    return magnitude - range.first < range.count;
}

#endif
