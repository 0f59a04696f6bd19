# Builds the stand-ins for the CUDA driver and the HIP runtime, from this directory and the kernels
# in cuda/. Each has a folder of its own.

EMULATOR := build/emulator
KERNELS := $(wildcard cuda/*.cu) tests/emulator/specimens.cu
EMULATOR_SOURCES := $(filter-out %/nvidia.cpp %/amd.cpp,$(wildcard tests/emulator/*.cpp))
EMULATOR_OBJECTS := $(patsubst %,$(EMULATOR)/%.o,$(KERNELS) $(EMULATOR_SOURCES))

HIP_INCLUDE = $(or $(ROCM_PATH),/opt/rocm)/include
CUDA_INCLUDE = $(shell nvcc --dryrun -c none.cu 2>&1 | sed -n 's/.* INCLUDES="-I\([^"]*\)".*/\1/p')
EMULATOR_FLAGS := -std=c++17 -g1 -march=native -fPIC -fvisibility=hidden -Wall -Wextra \
	-Werror=switch -MMD -MP -Icsrc
# A failed address check may return, for traffic.cpp, which ends the process unless it counts it.
KERNEL_FLAGS := -O1 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fno-exceptions \
	-fno-threadsafe-statics -Wno-unknown-pragmas -Icuda -include tests/emulator/device.h \
	-fsanitize=address,alignment,shift-exponent,integer-divide-by-zero -fno-sanitize-recover=all \
	-fsanitize-recover=address -fno-sanitize-address-use-after-scope

link_emulator = mkdir -p $(@D) && \
	$(CXX) -shared -fsanitize=address,undefined -Wl,-soname,$(@F) -o $@ $(filter %.o,$^)

$(EMULATOR)/nvidia/libcuda.so.1: $(EMULATOR_OBJECTS) $(EMULATOR)/tests/emulator/nvidia.cpp.o
	$(link_emulator)

# The empty file hides a real CUDA driver, which halfops would prefer.
$(EMULATOR)/amd/libamdhip64.so: $(EMULATOR_OBJECTS) $(EMULATOR)/tests/emulator/amd.cpp.o
	$(link_emulator) -Wl,--version-script=tests/emulator/amd.map
	touch $(@D)/libcuda.so.1

# A kernel file's only static variables are its __shared__ arrays, which each launch poisons.
$(EMULATOR)/%.cu.o: %.cu tests/emulator/rules.mk
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) $(KERNEL_FLAGS) -x c++ -c -o $@ $<
	objcopy --rename-section .bss=shared_memory $@

$(EMULATOR)/%.cpp.o: %.cpp tests/emulator/rules.mk
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) -O2 -isystem $(CUDA_INCLUDE) -isystem $(HIP_INCLUDE) -c -o $@ $<

-include $(wildcard $(EMULATOR)/cuda/*.d $(EMULATOR)/tests/emulator/*.d)
