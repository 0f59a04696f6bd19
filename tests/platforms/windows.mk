# Compiles and links for Windows all of the extension that does not need Python's headers. Nothing
# runs it. It needs Debian's gcc-mingw-w64-x86-64-win32.

WINDOWS := build/windows
WINDOWS_CC ?= x86_64-w64-mingw32-gcc
WINDOWS_SOURCES := $(filter-out csrc/python/% %/target_neon.c,$(wildcard csrc/*/*.c))
WINDOWS_OBJECTS := $(WINDOWS_SOURCES:%.c=$(WINDOWS)/%.o)

.PHONY: check-windows
check-windows: $(WINDOWS)/halfops.dll

$(WINDOWS)/halfops.dll: $(WINDOWS_OBJECTS) $(WINDOWS)/cuda_images.c
	$(WINDOWS_CC) -shared -Icsrc -o $@ $^

$(WINDOWS)/cuda_images.c: tools/cuda_build.py
	HALFOPS_CUDA=0 PYTHONPATH=tools $(PYTHON) -c \
		"import cuda_build; cuda_build.write_embedding('$(WINDOWS)')"

$(WINDOWS)/%.o: %.c tests/platforms/windows.mk tools/c_flags.py
	@mkdir -p $(@D)
	$(WINDOWS_CC) $(call c_flags,$<) -O1 -c -o $@ $<

-include $(WINDOWS_OBJECTS:.o=.d)
