#!/usr/bin/env bash
# Runs a Windows program under wine, with the settings and the drive C: of build/windows.
set -o pipefail
windows=$(cd "$(dirname "$0")/../../.." && pwd)/build/windows
export WINEPREFIX=$windows/prefix WINEDEBUG=-all WINEPATH=Z:$windows/bin
# NumPy needs Microsoft's C library, since wine's lacks crealf. The others would open dialogs.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe="
unset DISPLAY WAYLAND_DISPLAY PYTHONDONTWRITEBYTECODE

# Python does not start if a standard stream is a file of Linux, so each is a pipe.
{ : | wine "$@" 2>&1 >&3 | cat >&2; } 3>&1 | stdbuf -o0 tr -d '\r'
