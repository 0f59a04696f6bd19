# The digests of tests/corpus on this machine, with which those of other platforms are compared.

build/corpus/linux-x86_64.txt: build $(call groups,test)
	@mkdir -p $(@D)
	PYTHONPATH=$(CURDIR):$(CURDIR)/tests/support $(BIN)/python tests/corpus >$@.partial
	mv $@.partial $@
