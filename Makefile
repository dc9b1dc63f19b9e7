PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
# Two processes, each with whole files, since a file's tests share its models and servers. Their threads sleep
# where torch's would spin, or each would take the other's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile
# Most of their time goes to compiling kernels, so they take every core.
GPU_TESTS := -q -rfEs -n auto --maxprocesses 16 -m "heavy or not heavy" tests/ops tests/backends/cuda -k "triton-gpu or on_gpu"
CXX_FILES := $(wildcard csrc/*/*.h csrc/*/*.cpp)

.PHONY: install run test test-install test-kernels test-all test-cuda test-gpu test-gpu-offline test-torch lint format clean

install: $(VENV)/.built

run: install
	$(BIN)/jumar generate $(MODEL) --chat --prompt "$(PROMPT)" --temperature 0 --max-tokens 100

test: install
	$(PYTEST)

# Builds the wheel, installs it in a bare environment with only what it declares, and generates and serves from there.
test-install: install
	$(BIN)/pytest -q -m heavy tests/test_install.py -k wheel

# The C++ driver on every x86 build, natively or emulated. It needs libsimde-dev.
test-kernels: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q -m heavy tests/backends/cpu/test_builds.py -k "test_every_kernel_natively or test_every_kernel_on_emulated_x86"

# The Triton kernels, with no GPU: interpreted, and compiled for sm_80 and sm_90.
test-cuda: install
	$(PYTEST) -m "heavy or not heavy" tests/ops tests/backends/cuda -k "triton or cuda"

# The operator suite and whole engines on a real GPU, which every other target hides.
test-gpu: install
	JUMAR_TEST_GPU=1 $(BIN)/pytest $(GPU_TESTS)

# The same with no package index, on the packages that $(PYTHON) already has.
test-gpu-offline:
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/site .
	JUMAR_TEST_GPU=1 PYTHONPATH="$(abspath build/site)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest $(GPU_TESTS)

# On x86-64, the builds that this CPU cannot run need emulators and a cross-compiler. Their tests fail without:
#   apt-get install cmake libsimde-dev qemu-user g++-aarch64-linux-gnu
# The cluster tests make network namespaces, for which they need root and iproute2.
test-all: install $(VENV)/.heavy
	$(PYTEST) -m "heavy or not heavy"

# The graph and engine tests on another torch, in an environment of their own. For the oldest that is accepted:
#   make test-torch TORCH=2.5.1 TRANSFORMERS=5.3.0
test-torch:
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/pip install . torch==$(TORCH) transformers$(if $(TRANSFORMERS),==$(TRANSFORMERS)) pytest hypothesis
	.venv-$(TORCH)/bin/pytest -q $(addprefix tests/,graphs executor engine worker test_llm.py test_repeatable.py)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

# Held to the versions that are installed, so that the heavy tools cannot replace torch or transformers.
$(VENV)/.heavy: $(VENV)/.built requirements-heavy.txt
	$(BIN)/pip list --format=freeze | grep -E '^(torch|transformers)==' > $(VENV)/constraints.txt
	$(BIN)/pip install -r requirements-heavy.txt -c $(VENV)/constraints.txt
	touch $@

# An editable install: Python changes show at once, and changes to the kernels rebuild them.
$(VENV)/.built: $(VENV)/.tools pyproject.toml CMakeLists.txt $(CXX_FILES)
	$(BIN)/pip install --no-build-isolation --editable .
	touch $@
