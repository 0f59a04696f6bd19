# Compiles and links for Windows all of the extension that does not need Python's headers. Nothing
# runs it. It needs Debian's gcc-mingw-w64-x86-64-win32.

WINDOWS := build/windows
WINDOWS_CC ?= x86_64-w64-mingw32-gcc
WINDOWS_SOURCES := $(filter-out csrc/python/% %/target_neon.c,$(wildcard csrc/*/*.c))
windows_target_avx2 := -march=x86-64-v3
windows_target_avx512 := -march=x86-64-v4

.PHONY: check-windows
check-windows: $(WINDOWS)/halfops.dll

$(WINDOWS)/halfops.dll: $(WINDOWS_SOURCES:%.c=$(WINDOWS)/%.o) $(WINDOWS)/cuda_images.c
	$(WINDOWS_CC) -shared -Icsrc -o $@ $^

$(WINDOWS)/cuda_images.c: tools/cuda_build.py
	HALFOPS_CUDA=0 PYTHONPATH=tools $(PYTHON) -c \
		"import cuda_build; cuda_build.write_embedding('$(WINDOWS)')"

$(WINDOWS)/%.o: %.c $(wildcard csrc/*/*.h)
	@mkdir -p $(@D)
	$(WINDOWS_CC) -std=c11 -O1 -Wall -Wextra -Werror -Icsrc $(windows_$(*F)) -c -o $@ $<
