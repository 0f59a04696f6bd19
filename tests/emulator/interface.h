/* For checking halfops's own declarations of a driver's interface against the vendor's. */
#ifndef HALFOPS_EMULATOR_INTERFACE_H
#define HALFOPS_EMULATOR_INTERFACE_H

#include "gpu/driver_api.h"

#include <type_traits>

template <typename T> constexpr size_t pointee_bytes() {
    using Pointee = std::remove_pointer_t<T>;
    if constexpr (std::is_void_v<Pointee> || !std::is_pointer_v<T>) {
        return 0;
    } else {
        return sizeof(Pointee);
    }
}

/* An argument has the same width, and so has what it points to unless we declare it opaque. */
template <typename Ours, typename Theirs> constexpr bool is_passed_alike() {
    if constexpr (pointee_bytes<Ours>() != 0) {
        return sizeof(Ours) == sizeof(Theirs) && pointee_bytes<Ours>() == pointee_bytes<Theirs>();
    }
    return sizeof(Ours) == sizeof(Theirs);
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool is_called_alike(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
    return is_passed_alike<OurResult, TheirResult>() && (is_passed_alike<Ours, Theirs>() && ...);
}

#define CALLED_ALIKE(name, result, parameters)                                                     \
    static_assert(is_called_alike(static_cast<result(*) parameters>(nullptr), name))
#define SAME(ours, theirs) static_assert(int(ours) == int(theirs))

#define SAME_FIELD(ours, Theirs, theirs)                                                           \
    static_assert(offsetof(ho_cu_pool_properties, ours) == offsetof(Theirs, theirs))
#define SAME_POOL_PROPERTIES(Theirs)                                                               \
    SAME(sizeof(ho_cu_pool_properties), sizeof(Theirs));                                           \
    SAME_FIELD(allocation_type, Theirs, allocType);                                                \
    SAME_FIELD(handle_types, Theirs, handleTypes);                                                 \
    SAME_FIELD(location_type, Theirs, location.type);                                              \
    SAME_FIELD(location_id, Theirs, location.id);                                                  \
    SAME_FIELD(security_attributes, Theirs, win32SecurityAttributes)

#endif
