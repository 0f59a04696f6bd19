# Builds the wheel for AArch64 Linux, installs it, and runs the corpus and the tests on it in qemu.
# It needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
#
#   make test-aarch64 ARGS="--one-in 10 tests/dtype"   a part of the suite, which takes long

AARCH64 := $(CURDIR)/build/aarch64
AARCH64_VERSION := 3.12
AARCH64_SITE := $(AARCH64)/guest/lib/python$(AARCH64_VERSION)/site-packages

# Neither of these has the checkout on its path.
AARCH64_HOST_PYTHON := env -u PYTHONPATH $(AARCH64)/host/bin/python -P
AARCH64_PYTHON = env PYTHONSAFEPATH=1 PYTHONPATH=$(CURDIR)/tests/support CC="$(AARCH64_CC)" \
	OPENBLAS_NUM_THREADS=1 $(AARCH64)/guest/bin/emulated-python

AARCH64_INSTALL := $(AARCH64_HOST_PYTHON) -m pip install -q --root-user-action ignore --no-compile \
	--upgrade --target $(AARCH64_SITE) --only-binary :all: \
	$(foreach tag,linux manylinux2014 manylinux_2_27 manylinux_2_28,--platform $(tag)_aarch64)

.PHONY: test-aarch64 aarch64-wheel aarch64-corpus aarch64-suite

test-aarch64: aarch64-corpus aarch64-suite

aarch64-corpus: aarch64-wheel build/corpus/linux-x86_64.txt
	$(AARCH64_PYTHON) tests/corpus >build/corpus/linux-aarch64.txt
	diff build/corpus/linux-x86_64.txt build/corpus/linux-aarch64.txt

# qemu 7.2 aborts when the child of a process with threads starts one. The test of Ctrl-C takes
# minutes here.
# Only the group `test` is installed, so the tests of other peers are skipped, in CI too.
aarch64-suite: aarch64-wheel
	CI= $(AARCH64_PYTHON) -m pytest -m "not heavy and not cuda and not forks" \
		--deselect tests/functions/test_faults.py::test_ctrl_c $(ARGS)

aarch64-wheel: $(AARCH64)/packages.stamp $(AARCH64)/guest/bin/emulated-python
	HALFOPS_CUDA=0 LDSHARED="$(AARCH64_CC) -shared" CFLAGS=-Werror LDFLAGS= \
		$(AARCH64_PYTHON) tests/platforms/build_wheel.py $(AARCH64)/wheel
	$(AARCH64_INSTALL) --no-deps $(AARCH64)/wheel/dist/*.whl
	$(AARCH64_HOST_PYTHON) -m compileall -q $(AARCH64_SITE)/halfops

# A native Python of the same version installs packages and compiles their bytecode far sooner.
$(AARCH64)/host/bin/python:
	micromamba create -q -y -p $(AARCH64)/host -c conda-forge python=$(AARCH64_VERSION) "pip>=25.1"

$(AARCH64)/guest/bin/python:
	micromamba create -q -y -p $(AARCH64)/guest -c conda-forge python=$(AARCH64_VERSION) \
		--platform linux-aarch64

$(AARCH64)/guest/bin/emulated-python: tests/platforms/aarch64_python.sh | $(AARCH64)/guest/bin/python
	install $< $@

$(AARCH64)/packages.stamp: pyproject.toml | $(AARCH64)/host/bin/python $(AARCH64)/guest/bin/python
	$(AARCH64_INSTALL) --group build --group test
	$(AARCH64_HOST_PYTHON) -m compileall -q -x '/(tests?|idlelib|lib2to3|pip)/' $(dir $(AARCH64_SITE))
	touch $@
