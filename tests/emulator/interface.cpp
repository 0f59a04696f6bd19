/* Checks halfops's own declarations of the driver's interface against the toolkit's. */
#include "gpu/driver_api.h"

#include <cuda.h>
#include <string_view>
#include <type_traits>

template <typename T> constexpr size_t pointee_bytes() {
    using Pointee = std::remove_pointer_t<T>;
    if constexpr (std::is_void_v<Pointee>) {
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

template <typename... Ours, typename... Theirs>
constexpr bool is_called_alike(int (*)(Ours...), CUresult (*)(Theirs...)) {
    return (is_passed_alike<Ours, Theirs>() && ...);
}

/* cuda.h defines a function's name as a macro for its current symbol. */
#define SYMBOL(name) std::string_view(#name)
#define CHECK(name, suffix, parameters)                                                            \
    static_assert(SYMBOL(name) == #name suffix);                                                   \
    static_assert(is_called_alike(static_cast<int(*) parameters>(nullptr), name));
HO_DRIVER_FUNCTIONS(CHECK)

#define SAME(ours, theirs) static_assert(int(ours) == int(theirs))
SAME(HO_CU_SUCCESS, CUDA_SUCCESS);
SAME(HO_CU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(HO_CU_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
SAME(HO_CU_NOT_READY, CUDA_ERROR_NOT_READY);
SAME(HO_CU_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(HO_CU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(HO_CU_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
/* The stand-in checks the other constants when they are passed to it. */
