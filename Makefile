# Each target builds the environment that it needs. Those with transformers need Python 3.11, the others 3.10.
PYTHON ?= python3
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# One more than two cores, since many tests wait for a simulated step, a timeout or Ray.
TEST_JOBS ?= 3
# For gpu-check: other interpreters whose engines to check, and a model in place of its own.
ENGINE_PYTHONS ?=
CHECK_MODEL ?=

.PHONY: demo test test-quick test-releases lint gpu-check clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m profile_generation $(DEMO_MODEL) --config configs/quick.yaml

test: lint
	.venv/bin/pytest -n $(TEST_JOBS) --dist worksteal -m 'not all_releases' $(PYTEST_FLAGS)

test-quick: .venv-quick/ready
	.venv-quick/bin/pytest -n $(TEST_JOBS) --dist worksteal -W error -m 'not (extras or slow)' $(PYTEST_FLAGS)

test-releases: .venv/ready
	.venv/bin/pytest -n $(TEST_JOBS) --dist worksteal -m all_releases $(PYTEST_FLAGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

gpu-check: .venv-demo/ready
	.venv-demo/bin/python -m pip install --quiet 'transformers[serving]'
	.venv-demo/bin/python -m profile_generation doctor --gpu-check $(CHECK_MODEL) $(addprefix --python ,$(ENGINE_PYTHONS))

clean:
	rm -rf .venv .venv-demo .venv-quick .cache

.venv-demo/ready: EXTRAS = transformers
.venv-quick/ready: EXTRAS = test
.venv/ready: EXTRAS = transformers,ray,dev
# Compiling every module takes longer than installing it. The tests compile the few that they import.
.venv/ready: export PIP_COMPILE = 0
.venv-demo/ready .venv/ready: OLDEST_MINOR = 11
OLDEST_MINOR = 10
%/ready: pyproject.toml scripts/install_torch.sh profile_generation/client/transport/_reader.c
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, $(OLDEST_MINOR)))' || \
		{ echo "This needs Python 3.$(OLDEST_MINOR) or newer. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $*
	$(if $(findstring transformers,$(EXTRAS)),sh scripts/install_torch.sh $*/bin/python)
	$*/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
