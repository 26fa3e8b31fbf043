VENV ?= .venv
PORT ?= 8080
JOBS ?= 2
BIN := $(VENV)/bin
DJL := .components/djl/installed

export VENV
export OPT_OUT_TRACKING := true
export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1
export HF_HUB_DISABLE_TELEMETRY := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve serve-djl test test-quick test-trtllm test-trtllm-gpu lint docs bench

install: $(VENV)/serve.ok

serve: $(VENV)/serve.ok
	$(BIN)/slotwise serve properties/cpu --port $(PORT)

serve-djl: $(VENV)/serve.ok $(DJL)
	$(BIN)/python -m tests.support.djl properties/cpu $(PORT)

test: $(VENV)/vllm.ok $(DJL)
	$(BIN)/pytest -n $(JOBS) --dist loadgroup $(ARGS)

test-quick: $(VENV)/dev.ok
	$(BIN)/pytest -m 'not (djl or vllm or slow)' $(ARGS)

test-trtllm: $(VENV)/dev.ok $(DJL)
	SLOTWISE_NO_SKIPS=1 $(BIN)/pytest -m trtllm $(ARGS)

# In an environment that has TensorRT-LLM and a GPU. It adds only what is missing there.
test-trtllm-gpu: $(DJL)
	python3 -m pip install . pytest pytest-timeout peft psutil
	SLOTWISE_REAL_TRTLLM=1 SLOTWISE_NO_SKIPS=1 python3 -m pytest -m trtllm \
		tests/engines/test_contract.py tests/servers/test_mixed_run.py $(ARGS)

lint: $(VENV)/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate.py --check

docs: $(VENV)/serve.ok
	$(BIN)/python tools/generate.py

bench: $(VENV)/vllm.ok $(DJL)
	$(BIN)/python -m benchmarks $(ONLY) $(if $(ROUNDS),--rounds $(ROUNDS))

$(VENV)/serve.ok: pyproject.toml tools/install.sh
	tools/install.sh serve && touch $@

$(VENV)/dev.ok: $(VENV)/serve.ok requirements/dev.txt
	tools/install.sh dev && touch $@

$(VENV)/vllm.ok: $(VENV)/dev.ok
	tools/install.sh vllm && touch $@

$(DJL): tests/djl_host/pom.xml
	tools/install.sh djl
