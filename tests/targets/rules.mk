# Runs every CPU target on an x86-64 Linux machine with AVX2, and compares what it computes with the
# scalar target. Each is a program of its own, which prints a digest for each operation and kernel.
# It needs Debian's libsimde-dev, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.

TARGETS := build/targets
NEON_CC ?= aarch64-linux-gnu-gcc
TARGET_RULES := tests/targets/rules.mk tools/c_flags.py

compiler = $(if $(filter neon,$*),$(NEON_CC),$(CC))
vocabulary = $(if $(filter scalar,$*),core/lane.h,simd/$*.h)
# SIMDe translates AVX-512 to AVX2, so that target is compiled with the flags of the other.
vector_flags = $(call c_flags,target_$(subst avx512,avx2,$*).c) $(flags_$*)
# SIMDe is slow to optimise. At -O1, GCC 12 gives one of its temporaries a stack slot that is in use.
flags_avx512 := -O1 -fstack-reuse=none -Wno-psabi -include tests/targets/simde_avx512.h
runner_neon := qemu-aarch64

.PHONY: test-targets test-lane-coverage test-old-processors
TARGET_OBJECTS := $(addprefix $(TARGETS)/%/,target.o lanes.o kernels.o digest.o platform_cpu.o)
.PRECIOUS: $(TARGET_OBJECTS) $(TARGETS)/%.program $(TARGETS)/%.digests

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

$(TARGETS)/%/target.o: csrc/targets/target_%.c $(TARGET_RULES)
	@mkdir -p $(@D)
	$(compiler) $(vector_flags) -c -o $@ $<

$(TARGETS)/%/lanes.o: tests/targets/lanes.c $(TARGET_RULES)
	@mkdir -p $(@D)
	$(compiler) $(vector_flags) -include $(vocabulary) -c -o $@ $<

compile_harness = mkdir -p $(@D) && $(compiler) $(call c_flags,$<) -O2 -DTABLE=ho_$*_kernels -c -o $@ $<

$(TARGETS)/%/kernels.o: tests/targets/kernels.c $(TARGET_RULES)
	$(compile_harness)

$(TARGETS)/%/digest.o: tests/targets/digest.c $(TARGET_RULES)
	$(compile_harness)

$(TARGETS)/%/platform_cpu.o: csrc/runtime/platform_cpu.c $(TARGET_RULES)
	$(compile_harness)

$(TARGETS)/%.program: $(TARGET_OBJECTS)
	$(compiler) -static -o $@ $^ -lm

$(TARGETS)/%.digests: $(TARGETS)/%.program
	$(runner_$*) $< >$@.partial
	mv $@.partial $@

-include $(wildcard $(TARGETS)/*/*.d)
