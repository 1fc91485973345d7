# The tests on other processors and with other versions. They are too slow for CI; docs/how-to/machines.md has more.
# `make test-lowest TESTS="tests/nn -k delays"` runs a part.

ENVS ?= $(CURDIR)/.venvs
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
PYTEST := -m pytest -q -p no:cacheprovider

.PHONY: test-lowest test-newest test-no-avx2 test-aarch64 test-nodes test-package

test-lowest test-newest: test-%: $(ENVS)/%/.ready
	PYTHONPATH=src $(ENVS)/$*/bin/python $(PYTEST) $(TESTS)

$(ENVS)/lowest/.ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python .ci/lowest.py > $(@D)/lowest.txt
	$(@D)/bin/pip install -q --no-compile --prefer-binary -c $(@D)/lowest.txt -e '.[dev]'
	$(@D)/bin/pip install -q --no-deps -r .ci/peers.txt
	touch $@

# Where h5py has no wheel for that Python yet, building it needs Debian's libhdf5-dev.
$(ENVS)/newest/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile --prefer-binary --upgrade --upgrade-strategy eager -e '.[dev]'
	$(@D)/bin/pip install -q --no-deps -r .ci/peers.txt
	touch $@

# Our kernels and Numba's are compiled for a processor of 2008, and torch uses its plainest code too.
test-no-avx2: $(VENV)/.dev
	NUMBA_CPU_NAME=nehalem NUMBA_CPU_FEATURES= ATEN_CPU_CAPABILITY=default \
		$(BIN)/python $(PYTEST) $(or $(TESTS),tests/engine tests/nn tests/data/batches)

# This needs Debian's qemu-user and mmdebstrap, and changes nothing outside its folder.
ARM := $(ENVS)/aarch64
ARM_WHEELS := --target $(ARM)/packages --python-version 3.11 --only-binary :all: --upgrade \
	--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64

# Emulation would take hours over all the layers' tests. These reach every kernel, and the job queue's atomics.
ARM_TESTS := $(addprefix tests/engine/test_,runtime.py operators.py memory.py stacks.py \
	targets.py::test_the_thread_count_changes_no_bit targets.py::test_no_split_of_the_queue_changes_a_bit \
	connection_kernels.py::test_the_thread_count_changes_no_bit \
	connection_kernels.py::test_no_kernel_leaves_its_buffers_or_reads_poisoned_scratch) \
	tests/nn/test_oracle.py::test_equals_the_equations

test-aarch64: $(ARM)/.ready
	$(ARM)/python $(PYTEST) $(or $(TESTS),$(ARM_TESTS))

$(ARM)/.ready: .ci/emulated-python
	mkdir -p $(ARM) && rm -rf $(ARM)/root
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(ARM)/root
	@# This is the last torch whose ARM wheel comes without CUDA. Pip would judge what it needs by our processor.
	$(OLDEST_PYTHON) -m pip install -q $(ARM_WHEELS) --no-deps torch==2.10.0
	$(OLDEST_PYTHON) -m pip install -q $(ARM_WHEELS) numpy llvmlite numba platformdirs filelock fsspec jinja2 \
		networkx sympy typing-extensions pydantic safetensors scipy matplotlib pytest hypothesis
	install .ci/emulated-python $(ARM)/python
	touch $@

test-nodes: $(VENV)/.dev
	FEWFIRE_TEST_NODES=1 $(BIN)/python $(PYTEST) tests/distributed/test_nodes.py

# The wheel is built from the sdist. Each is installed by itself, and run far from the checkout.
test-package: $(VENV)/.dev
	rm -rf $(ENVS)/package && $(PYTHON) -m venv $(ENVS)/package
	$(ENVS)/package/bin/pip install -q build
	$(ENVS)/package/bin/python -m build --outdir $(ENVS)/package/dist . > $(ENVS)/package/build.log
	set -e; cd $(ENVS)/package; unset PYTHONPATH; for file in dist/*.whl dist/*.tar.gz; do \
		bin/pip uninstall -q -y fewfire; rm -rf run c; \
		bin/pip install -q --no-compile -c $(CURDIR)/constraints.txt $$file; \
		bin/fewfire train digits --out run $(TRAIN); \
		bin/fewfire export run --format c --out c; \
		bin/fewfire check; \
	done
