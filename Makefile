PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: report lab test lint docs

report: .venv/.base
	$(BIN)/accuracy report --out reports

lab: .venv/.base
	$(BIN)/accuracy lab

# One thread a worker, since the workers already fill the cores.
test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.test
	$(BIN)/sphinx-build --fail-on-warning --quiet docs site

# torch goes first and alone, so that no other package's needs choose its build.
.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --requirement constraints.txt
	$(PIP) --editable .
	touch $@

.venv/.test: .venv/.base
	$(PIP) --editable '.[executorch,onnx,test,lint,docs]'
	touch $@
