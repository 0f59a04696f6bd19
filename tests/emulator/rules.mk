# Builds the stand-in for the CUDA driver from this directory and the kernels in cuda/.

EMULATOR := build/emulator
KERNELS := $(wildcard cuda/*.cu) tests/emulator/specimens.cu
EMULATOR_OBJECTS := $(patsubst %,$(EMULATOR)/%.o,$(KERNELS) $(wildcard tests/emulator/*.cpp))

CUDA_INCLUDE = $(shell nvcc --dryrun -c none.cu 2>&1 | sed -n 's/.* INCLUDES="-I\([^"]*\)".*/\1/p')
EMULATOR_FLAGS := -std=c++17 -g1 -march=native -fPIC -fvisibility=hidden -Wall -Wextra \
	-Werror=switch -MMD -MP -Icsrc
# A failed address check may return, for traffic.cpp, which ends the process unless it counts it.
KERNEL_FLAGS := -O1 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fno-exceptions \
	-fno-threadsafe-statics -Wno-unknown-pragmas -Icuda -include tests/emulator/device.h \
	-fsanitize=address,alignment,shift-exponent,integer-divide-by-zero -fno-sanitize-recover=all \
	-fsanitize-recover=address -fno-sanitize-address-use-after-scope

$(EMULATOR)/libcuda.so.1: $(EMULATOR_OBJECTS)
	$(CXX) -shared -fsanitize=address,undefined -Wl,-soname,libcuda.so.1 -o $@ $^

# A kernel file's only static variables are its __shared__ arrays, which each launch poisons.
$(EMULATOR)/%.cu.o: %.cu tests/emulator/rules.mk
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) $(KERNEL_FLAGS) -x c++ -c -o $@ $<
	objcopy --rename-section .bss=shared_memory $@

$(EMULATOR)/%.cpp.o: %.cpp tests/emulator/rules.mk
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) -O2 -isystem $(CUDA_INCLUDE) -c -o $@ $<

-include $(EMULATOR_OBJECTS:.o=.d)
