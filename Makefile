PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NEWEST := .venv/newest-sglang
# On a GPU, the newest SGLang would need its own builds of torch and of its kernels.
SGLANG ?= $(if $(shell command -v nvidia-smi),,$(abspath $(NEWEST)))
PYTEST := PYTHONPATH=$(SGLANG) OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal

.PHONY: demo test quick lint install

demo: $(INSTALLED)
	$(BIN)/sglang-laguna demo

# Pass options to pytest in ARGS, as in: make test ARGS="-m 'not server'"
test: $(INSTALLED) $(NEWEST)
	$(PYTEST) $(ARGS)

quick: $(INSTALLED) $(NEWEST)
	$(PYTEST) tests/formats tests/checkpoint tests/test_*.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]' sglang==0.5.23
	touch $@

# The newest SGLang is laid over the dependencies of the oldest, so that one environment has both.
# The last two packages are the ones that it needs beyond those.
$(NEWEST): | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --target $@ sglang==1.0.1 meteorjson blake3
