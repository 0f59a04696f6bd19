/* A Windows program that stands for a compiler or a linker of Linux, and waits for it, which wine's
 * CreateProcess cannot. It runs TOOLCHAIN with TOOL and its own arguments, as Linux spells them. */
#include <stdlib.h>
#include <windows.h>

LONG WINAPI __wine_unix_spawnvp(char *const *arguments, int wait);

/* Wine's drive Z: is the root. A path may follow an option, as in -IZ:\usr. */
static char *for_linux(const wchar_t *argument) {
    const int size = WideCharToMultiByte(CP_UTF8, 0, argument, -1, NULL, 0, NULL, NULL);
    char *text = malloc(size), *end = text;
    WideCharToMultiByte(CP_UTF8, 0, argument, -1, text, size, NULL, NULL);
    for (const char *at = text; *at; at++) {
        at += (*at == 'Z' || *at == 'z') && at[1] == ':' && (at[2] == '\\' || at[2] == '/') ? 2 : 0;
        *end++ = *at == '\\' ? '/' : *at;
    }
    *end = 0;
    return text;
}

int wmain(int count, wchar_t **given) {
    char **arguments = calloc(count + 2, sizeof *arguments);
    arguments[0] = TOOLCHAIN;
    arguments[1] = TOOL;
    for (int i = 1; i < count; i++) {
        arguments[i + 1] = for_linux(given[i]);
    }
    typeof(__wine_unix_spawnvp) *spawn =
        (void *)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
    return spawn(arguments, 1);
}
