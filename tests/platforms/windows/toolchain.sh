#!/bin/sh
# What setup.py gets when it runs gcc.exe, clang-cl.exe or link.exe under wine.
tool=$1
shift
libraries=build/windows/lib
headers=$(dirname "$0")/include
mingw=/usr/x86_64-w64-mingw32
cache=$(command -v ccache)

case $tool in
gcc)
    # Debian's defaults to msvcrt.dll, and Python's C library is the UCRT. Naming that first keeps
    # mingw-w64's own mathematical functions out, whose fmaf is wrong. gcc would check Python's
    # formats against msvcrt.dll's, which lack %zd.
    case " $* " in
    *" -c "*)
        set -- "$@" -isystem "$headers" -D_UCRT -D__MSVCRT_VERSION__=0xE00
        set -- "$@" -Werror -Wno-format $WINDOWS_CFLAGS
        ;;
    *) set -- -L$libraries "$@" $libraries/ucrtbase.lib ;;
    esac
    exec $cache x86_64-w64-mingw32-gcc "$@"
    ;;
clang-cl)
    case "$*" in *platform_windows.c*) set -- -DKEEP_GNUC "$@" ;; esac # For windows.h.
    for flag in $WINDOWS_CFLAGS; do set -- "$@" "/clang:$flag"; done
    exec clang-cl-15 /imsvc "$headers" /imsvc $mingw/include /FIprelude.h \
        /clang:-fgnuc-version=12 -D_UCRT /WX "$@"
    ;;
link)
    exec lld-link-15 /LIBPATH:$libraries "$@" ucrtbase.lib kernel32.lib
    ;;
esac
