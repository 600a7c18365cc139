# Every target sets up its virtual environment first.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
DEVICE ?= cpu
SAMPLES ?= 3
EXAMPLES ?= 100
SEED ?= $(shell date +%s)
LOWEST ?= build/lowest
TESTS ?=

BIN := .venv/bin
READY := .venv/.ready
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist worksteal
PROGRAMS := OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m support.program_sweep --jobs $(JOBS) --seed $(SEED)
OPINFO := OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m support.opinfo_sweep --jobs $(JOBS) --device $(DEVICE) --samples $(SAMPLES)

# mypy finds a package by its folder's name, so it gets a tree of links shaped like the installed package.
TYPED := build/typed/stepwell

# transformers, diffusers and peft import torchao wherever they find it, so only its own tests see it.
TORCHAO := build/torchao

# Compiling every installed module takes a minute, so Python compiles and keeps only those that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lowest lint sweep programs models operators speeds

demo: $(READY)
	$(BIN)/stepwell demo

test: $(READY)
	$(PYTEST)

# The packages of `dev` have no lower bounds, so they take the latest versions that fit the others.
lowest: BIN := $(LOWEST)/bin
lowest:
	test -x $(BIN)/uv || { $(PYTHON) -m venv $(LOWEST) && $(BIN)/python -m pip install uv; }
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct --only-binary :all: \
		--extra cu13 --extra models --extra testing pyproject.toml > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --python $(BIN)/python -r $(LOWEST)/versions.txt --editable ".[dev]"
	$(PYTEST) $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	ln -s "$(CURDIR)"/api/* $(foreach part,dialects internals lowering backends frontend,"$(CURDIR)/$(part)") $(TYPED)
	MYPYPATH=$(dir $(TYPED)) $(BIN)/mypy --strict -p stepwell
	PYTHONPATH=$(dir $(TYPED)) $(BIN)/lint-imports

sweep: $(READY)
	STEPWELL_TEST_EXAMPLES=$(EXAMPLES) STEPWELL_TEST_SEED=$(SEED) $(PYTEST) tests/properties tests/dialects/core/test_text.py

programs: $(READY)
	$(PROGRAMS) --programs 20000 --device $(DEVICE)
	$(PROGRAMS) --programs 2000 --target emulator
	$(PROGRAMS) --programs 2000 --calls --device $(DEVICE)

models: $(READY)
	$(PYTEST) -m slow
	$(PYTEST) tests/sweeps -k "not torchao"
	test -d $(TORCHAO) || $(BIN)/python -m pip install --no-deps --target $(TORCHAO) torchao==0.17.0
	PYTHONPATH=$(TORCHAO) $(PYTEST) tests/sweeps/test_language_models.py -k torchao

operators: $(READY)
	$(OPINFO) --dtype float32 --gradients
	$(OPINFO) --dtype float16 --dtype int64
	$(OPINFO) --samples 1 --transform vmap
	$(OPINFO) --samples 1 --transform grad

speeds: $(READY)
	$(BIN)/stepwell bench $$($(BIN)/python benchmarks/operators.py) --device $(DEVICE) --without inductor

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile "$(TORCH)" --editable ".[cu13,models,testing,dev]"
	touch $@
