# Each target sets up what it needs in .venv, and the tests in .venv-oldest too. Only Python and make have to be there.
PYTHON ?= python3
BIN := .venv/bin
# pip installs PyTorch, since it honours a machine's local wheels; uv is several times quicker for the rest.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALL_OLDEST := $(BIN)/uv pip install --quiet --python .venv-oldest/bin/python
# Nothing is compiled at install time, so without this every process would compile its frameworks again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick installs programs models lint docs benchmarks setup

demo: .venv/demo.ok
	$(BIN)/anybatch demo

test: setup
	$(BIN)/python -m tests

quick: .venv/dev.ok
	$(BIN)/python -m tests quick

# The oldest and the newest Python that we support, as versions or paths. uv fetches a version that it cannot find.
PYTHONS ?= 3.10 3.15
installs: .venv/dev.ok
	ANYBATCH_PYTHONS="$(PYTHONS)" $(BIN)/python -m pytest -q tests/product/test_installs.py

# With oneDNN, TensorFlow 2.22 corrupts its heap in one gradient that the per-sample loop needs.
programs: .venv/dev.ok
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.programs --framework torch --count 20000 --jobs 2
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.programs --framework jax --count 1000 --jobs 2
	OMP_NUM_THREADS=1 TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m tests.programs --framework tensorflow --count 1000 --jobs 2
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.programs --framework paddle --count 5000 --jobs 2

models: .venv/dev.ok
	$(BIN)/python -m benchmarks.exact_jax_zoo
	$(BIN)/python -m benchmarks.exact_tensorflow_models
	$(BIN)/python -m benchmarks.exact_paddle_zoo
	ANYBATCH_THOROUGH=1 $(BIN)/python -m pytest -q tests/tensorflow_exact

lint: .venv/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.ok
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --quiet

benchmarks: .venv/dev.ok
	$(BIN)/python -m benchmarks

setup: .venv/dev.ok .venv-oldest/ok

.venv/torch.ok: requirements/torch.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -r requirements/torch.txt uv
	touch $@

.venv/demo.ok: .venv/torch.ok pyproject.toml
	$(INSTALL) -e ".[demo]"
	touch $@

.venv/dev.ok: .venv/demo.ok requirements/dev.txt requirements/no-deps.txt
	$(INSTALL) -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/no-deps.txt
	touch $@

# TensorFlow 2.15 has wheels up to Python 3.11.
OLDEST_PYTHON ?= 3.11
.venv-oldest/ok: requirements/oldest.txt requirements/oldest-no-deps.txt pyproject.toml | .venv/torch.ok
	$(BIN)/uv venv --quiet --allow-existing --python $(OLDEST_PYTHON) .venv-oldest
	$(INSTALL_OLDEST) -e . -r requirements/oldest.txt
	$(INSTALL_OLDEST) --no-deps -r requirements/oldest-no-deps.txt
	touch $@
