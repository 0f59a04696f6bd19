#!/bin/sh
# Runs the AArch64 python beside it. That takes this script for sys.executable, so it can start
# others where the kernel does not know AArch64 programs.
# This processor has neither SVE nor pointer authentication, which qemu is slow to emulate.
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" "${0%/*}/python" "$@"
