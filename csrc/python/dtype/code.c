#include "python/dtype/code.h"

#include "runtime/dispatch.h"
#include "runtime/platform.h"

static unsigned convert(ho_format to, void *out, ho_format from, const void *in, int64_t count) {
    const ho_fp_state saved = ho_fp_enter();
    const unsigned flags =
        ho_scalar_kernels.cast(&(ho_cast){.from = from, .to = to, .reports = true},
                               &(ho_block){.data = {out, (char *)in}, .count = count});
    ho_fp_leave(saved);
    return flags;
}

uint16_t ho_round_to_code(const ho_dtype *dtype, double value, unsigned *flags) {
    uint16_t code;
    unsigned raised;
    if (ho_is_narrow(dtype->format)) {
        const float odd = ho_f32_round_to_odd(value);
        uint8_t byte;
        raised = convert(dtype->format, &byte, HO_F32, &odd, 1) & ~(unsigned)HO_FP_UNDERFLOW;
        code = byte;
    } else {
        code = ho_bf16_from_f64(value);
        raised = (code & 0x7fff) == 0x7f80 && isfinite(value) ? HO_FP_OVERFLOW : 0;
    }
    if (flags) {
        *flags = raised;
    }
    return code;
}

void ho_tabulate_codes(ho_dtype *dtype) {
    enum { LAST = 255, ZERO = 127 };
    uint8_t codes[LAST + 1];
    for (int code = 0; code <= LAST; code++) {
        codes[code] = (uint8_t)code;
    }
    convert(HO_BF16, dtype->widened, dtype->format, codes, LAST + 1);
    const int sign = (int)ho_sign_bit(dtype->format);
    for (int code = 0; code <= LAST; code++) {
        const int size = code & (sign - 1);
        const int rank = !ho_has_sign(dtype->format) ? code : ZERO + (code & sign ? -size : size);
        const bool nan = (dtype->widened[code] & 0x7fff) > 0x7f80;
        dtype->ranks[0][code] = (uint8_t)(nan ? LAST : rank);
        dtype->ranks[1][code] = (uint8_t)(nan ? LAST : LAST - 1 - rank);
    }
}
