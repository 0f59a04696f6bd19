/* Stands in for the static part of Microsoft's C runtime, which comes only with Visual Studio. It
 * has what clang-cl's code needs from there and no more, so a call of one of LLVM's own helpers
 * fails to link here as it would with link.exe. */
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

int _fltused;

int _DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }

/* Microsoft's stdio.h has these two inline. Option 2 asks for the result of standard C. */
int __stdio_common_vsprintf(uint64_t options, char *to, size_t size, const char *format,
                            void *locale, va_list arguments);

int vsnprintf(char *to, size_t size, const char *format, va_list arguments) {
    return __stdio_common_vsprintf(2, to, size, format, NULL, arguments);
}

int snprintf(char *to, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(to, size, format, arguments);
    va_end(arguments);
    return length;
}

/* The check of a frame that holds arrays. */
uintptr_t __security_cookie = 0x68616c666f70;

void __security_check_cookie(uintptr_t found) {
    if (found != __security_cookie) {
        __builtin_trap();
    }
}

/* Thread-local variables. The linker sorts sections by what follows the dollar sign, and the loader
 * copies all between these two for each thread. */
__attribute__((section(".tls"))) char _tls_start;
__attribute__((section(".tls$ZZZ"))) char _tls_end;
uint32_t _tls_index;

const struct {
    void *start, *end, *index, *callbacks;
    uint32_t zero_fill, characteristics;
} _tls_used = {&_tls_start, &_tls_end, &_tls_index};
