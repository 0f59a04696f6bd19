# Runs every CPU target on an x86-64 Linux machine with AVX2, and compares what it computes with the
# scalar target. Each is a program of its own, which prints a digest for each operation and kernel.
# It needs Debian's libsimde-dev, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.

TARGETS := build/targets
NEON_CC ?= aarch64-linux-gnu-gcc
TARGET_FLAGS := -std=c11 -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -Werror -Icsrc
TARGET_INPUTS := $(wildcard csrc/core/*.h csrc/kernels/*.h csrc/kernels/*/*.h csrc/simd/*.h tests/targets/*.h) \
	tests/targets/rules.mk
HARNESS := tests/targets/kernels.c tests/targets/digest.c csrc/runtime/platform_cpu.c

compiler = $(if $(filter neon,$*),$(NEON_CC),$(CC)) $(TARGET_FLAGS)
vocabulary = $(if $(filter scalar,$*),core/lane.h,simd/$*.h)
flags_avx2 := -mavx2 -mfma -mf16c
# SIMDe is slow to optimise. At -O1, GCC 12 gives one of its temporaries a stack slot that is in use.
flags_avx512 := $(flags_avx2) -O1 -fstack-reuse=none -Wno-psabi -include tests/targets/simde_avx512.h
runner_neon := qemu-aarch64

.PHONY: test-targets test-lane-coverage test-old-processors
.PRECIOUS: $(TARGETS)/%.kernels.o $(TARGETS)/%.lanes.o $(TARGETS)/%.program $(TARGETS)/%.digests

test-targets: $(addprefix test-target-,avx512 neon avx2) test-lane-coverage test-old-processors

test-target-%: $(TARGETS)/%.digests $(TARGETS)/scalar.digests
	diff $^

test-lane-coverage:
	@for name in $$(grep -oE '\bv[fuhm]_\w+\(' csrc/core/lane.h | sort -u); do \
		grep -qF "$$name" tests/targets/lanes.c || { echo "lanes.c never calls $$name)"; exit 1; }; \
	done

# The extension itself, on processors that lack what the faster targets need.
test-old-processors: build
	qemu-x86_64 -cpu Nehalem $(BIN)/python tests/targets/fall_back.py scalar
	qemu-x86_64 -cpu max,-avx512f $(BIN)/python tests/targets/fall_back.py avx2

$(TARGETS)/%.kernels.o: csrc/targets/target_%.c $(TARGET_INPUTS)
	@mkdir -p $(@D)
	$(compiler) $(flags_$*) -c -o $@ $<

$(TARGETS)/%.lanes.o: tests/targets/lanes.c $(TARGET_INPUTS)
	@mkdir -p $(@D)
	$(compiler) $(flags_$*) -include $(vocabulary) -c -o $@ $<

$(TARGETS)/%.program: $(TARGETS)/%.kernels.o $(TARGETS)/%.lanes.o $(HARNESS)
	$(compiler) -O2 -static -DTABLE=ho_$*_kernels -o $@ $^ -lm

$(TARGETS)/%.digests: $(TARGETS)/%.program
	$(runner_$*) $< >$@.partial
	mv $@.partial $@
