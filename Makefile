PYTHON ?= python3
BIN := .venv/bin
# The tests' networks are too small to use a second thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# What a GPU host that has torch, timm, Lightning and the usual scientific packages may still lack.
CARRIED := annotated-types beautifulsoup4 lightly platformdirs pydantic pydantic-core setuptools soupsieve typing-extensions typing-inspection
HOST_PYTHON ?= 3.12
# Other test files need packages that such a host lacks, even to be collected.
CUDA_TESTS = $(shell grep -rl --include='test_*.py' --exclude-dir=speed 'mark\.cuda' tests)

.PHONY: run test test-slow check board-data speed lint install wheels gpu

run: install
	$(BIN)/bench run --method gcmae --protocol transfer

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

check: install
	$(BIN)/bench check
	$(BIN)/bench leaderboard --check

# For a release. The board's datasets must have been added.
board-data: install
	$(BIN)/bench leaderboard pack --out dist/board-data.zip

speed: install
	$(BIN)/pytest tests/speed --benchmark-columns=median,rounds

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict bench methods datasets protocols

# Run where there is a network; then take the checkout, with .whl/, to the host.
wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --constraint constraints.txt --no-deps --only-binary=:all: --dest .whl \
		--python-version $(HOST_PYTHON) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(CARRIED)

# Uses the host's own Python and no network, and installs only under build/.
gpu: export PYTHONPATH := $(CURDIR)/build/site
gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu needs a GPU that torch can use.")'
	rm -rf build
	$(if $(wildcard .whl/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --target build/site .whl/*.whl)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/site .
	$(PYTHON) -P -m pytest -m cuda $(CUDA_TESTS); tests=$$?; \
	BENCH_HOME=build/home $(PYTHON) -P -m bench run --method gcmae,simclr --protocol fp16 --device cuda \
		--source synthetic-node --target synthetic-colon --out build/results; protocol=$$?; \
	$(PYTHON) -P -m pytest tests/speed -m cuda --benchmark-columns=median,rounds && \
	exit $$((tests | protocol))

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
