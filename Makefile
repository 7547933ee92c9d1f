# Every target does its own set-up. `make up ARGS="--http-workers 4"` passes flags on.
PYTHON ?= python3
BIN := .venv/bin
CONDA := .tools/conda
CPU_ENGINES := tests/support/cpu_engines
Q8_GGUF := .tools/smollm2-135m-q8_0.gguf
ARGS ?=
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: up test test-unit test-real engines agents check format bench chaos soak upgrades clean

up: .venv/.run
	$(BIN)/fleetctl up $(ARGS)

test: .venv/.dev
	$(BIN)/pytest tests/unit tests/integration -n 3 --dist loadfile $(ARGS)

test-unit: .venv/.dev
	$(BIN)/pytest tests/unit -n 2 $(ARGS)

# Also needs the Debian packages that docs/development.md lists, and root for network namespaces.
test-real: .venv/.test-real engines agents
	PATH="$$PATH:$(abspath $(CONDA))/bin" $(BIN)/pytest tests/real -n 2 --dist loadgroup $(ARGS)

engines: $(CONDA)/.installed .tools/ollama/.installed .tools/vllm/.installed .tools/sglang/.installed

agents: .tools/agents/.installed

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry .

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# ARGS goes to the routing replay: `make bench ARGS="--trace FILE --runs 3"`.
bench: .venv/.test-real $(CONDA)/.installed .tools/peers/.installed .tools/vllm/.installed
	$(BIN)/python -m tests.benchmarks.relay --peers .tools/peers/bin
	$(BIN)/python -m tests.benchmarks.routing
	$(BIN)/python -m tests.benchmarks.routing replay --peers .tools/peers/bin $(ARGS)
	$(BIN)/python -m tests.benchmarks.routing vllm --peers .tools/peers/bin
	$(BIN)/python -m tests.benchmarks.routing.growth
	$(BIN)/python -m tests.benchmarks.routing.bypass
	$(BIN)/python -m tests.benchmarks.routing.restart
	$(BIN)/python -m tests.benchmarks.generator
	$(BIN)/python -m tests.benchmarks.generator llamacpp $(Q8_GGUF) --llama-server $(CONDA)/bin/llama-server
	$(BIN)/python -m tests.benchmarks.constrained
	$(BIN)/python -m tests.benchmarks.models
	$(BIN)/python -m tests.benchmarks.memory
	$(BIN)/python -m tests.benchmarks.scrape
	$(BIN)/python -m tests.benchmarks.embeddings --llama-server $(CONDA)/bin/llama-server

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

upgrades: .venv/.dev
	$(BIN)/python -m tests.upgrades $(ARGS)

clean:
	rm -rf .venv .tools dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.test-real: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(CONDA)/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(CONDA)) --channel conda-forge 'llama.cpp=*=cpu*' kubernetes-server
	touch $@

bench: $(Q8_GGUF)
$(Q8_GGUF): | .venv/.test-real $(CONDA)/.installed
	$(BIN)/python -c 'from tests.support.llamacpp import gguf_path; gguf_path()'
	$(CONDA)/bin/llama-quantize .tools/smollm2-135m-f16.gguf $@.partial Q8_0
	mv $@.partial $@

# In a prefix of its own, because it crashes if it finds llama.cpp's ggml libraries.
.tools/ollama/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge 'ollama=0.24.0=cpu*'
	touch $@

.tools/vllm/.installed .tools/sglang/.installed: .tools/%/.installed: $(CPU_ENGINES)/%/requirements.txt $(CPU_ENGINES)/install
	PYTHON=$(PYTHON) $(CPU_ENGINES)/install $*
	touch $@

.tools/agents/.installed: tests/support/agent_clis.json
	mkdir -p $(@D)
	cp $< $(@D)/package.json
	npm install --prefix $(@D) --no-package-lock --no-audit --no-fund
	touch $@

.tools/peers/.installed: tests/benchmarks/peer_requirements.txt
	$(PYTHON) -m venv .tools/peers
	.tools/peers/bin/pip install --quiet --requirement $<
	touch $@
