# Every target sets up what it needs in a virtual environment. Choose its Python with PYTHON=.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt \
	$(wildcard tfbridge/native/*.cpp tfbridge/native/*.h)
# The C++ checks and the fuzzers have makefiles of their own, which run in parallel.
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
IN_PARALLEL := --no-print-directory --jobs $(JOBS) BIN=$(BIN)

.PHONY: demo docs test test-native test-gpu test-vision fuzz bench soak
.NOTPARALLEL:

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build

# mypy and mkdocs use one core, so they run beside the native checks.
test: $(VENV)/.has-reference
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	($(BIN)/mypy && $(BIN)/mkdocs build) & types=$$!; \
		$(MAKE) $(IN_PARALLEL) --file tests/native/Makefile; native=$$?; \
		wait $$types && exit $$native
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-native: $(VENV)/.has-dev
	$(MAKE) $(IN_PARALLEL) --file tests/native/Makefile

fuzz: $(VENV)/.has-dev
	$(MAKE) $(IN_PARALLEL) --file fuzz/Makefile --keep-going

test-gpu: $(VENV)/.has-dev
	TFBRIDGE_REQUIRE_GPU=1 $(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.feeding

# torchvision brings a build of torch of its own, so it is kept apart.
test-vision: $(VENV)/.has-reference
	$(PYTHON) -m venv $(VENV)/torchvision
	$(VENV)/torchvision/bin/pip install --quiet torchvision
	$(BIN)/hf download microsoft/resnet-50 config.json preprocessor_config.json model.safetensors
	TFBRIDGE_TORCHVISION=$(VENV)/torchvision/bin/python $(BIN)/python -m pytest tests/vision

bench: $(VENV)/.has-reference
	$(INSTALL) --quiet --requirement benchmarks/requirements.txt \
		|| echo "Some optional peers could not be installed; measuring without them."
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.choosing
	$(BIN)/python -m benchmarks.writing
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

# pip arrives last, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "tfbridge needs Python 3.11 or newer: name one with PYTHON="; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-demo: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable '.[demo]'
	@touch $@

$(VENV)/.has-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable '.[demo,dev]'
	@touch $@ $(VENV)/.has-demo

$(VENV)/.has-reference: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[demo,reference,dev]'
	@# pip would do this on one core, and for every package's own tests too. A few files
	@# are written for a newer Python, and fail.
	@$(BIN)/python -W ignore -m compileall -qq -j $(JOBS) -x '/tests?/' $(VENV)/lib tfbridge || true
	@touch $@ $(VENV)/.has-demo $(VENV)/.has-dev
