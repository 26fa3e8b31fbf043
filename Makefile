VENV ?= .venv
PORT ?= 8080
JOBS ?= 2
BIN := $(VENV)/bin
DJL := .components/djl/installed
# The vLLM of the newest LMI image, and the path that makes it use the model runner of a GPU.
LMI_VLLM := .components/vllm/0.33.0
ON_GPU_RUNNER := PYTHONPATH=$(abspath tests/gpu_runner):$(abspath $(LMI_VLLM))
RUST_FRONT_END := .components/vllm-rs
TRANSFORMERS := .components/transformers
AWS_TOOLS := .components/aws-tools
CODING_AGENTS := .components/coding-agents
SUITES := .components/suites
BFCL := .components/bfcl
TEST_PACKAGES := pytest pytest-asyncio pytest-timeout hypothesis peft psutil

export VENV
export OPT_OUT_TRACKING := true
export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1
export HF_HUB_DISABLE_TELEMETRY := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve serve-djl lint docs bench fuzz fuzz-adapters soak test test-long \
	test-gpu-runner test-newest-transformers test-quick test-matrix test-families test-parallel test-gpu \
	test-trtllm test-trtllm-gpu test-million-rows fuzz-sentence-models test-recipes \
	test-coding-agents conformance bfcl

install: $(VENV)/serve.ok

serve: $(VENV)/serve.ok
	$(BIN)/slotwise serve properties/cpu --port $(PORT)

serve-djl: $(VENV)/serve.ok $(DJL)
	$(BIN)/python -m tests.support.djl properties/cpu $(PORT)

test: $(VENV)/vllm.ok $(DJL)
	$(BIN)/pytest -n $(JOBS) --dist loadgroup -m 'not long' $(ARGS)

test-long: $(VENV)/vllm.ok $(DJL)
	$(BIN)/pytest -n $(JOBS) --dist loadgroup -m long $(ARGS)

test-gpu-runner: $(LMI_VLLM)/installed $(DJL)
	$(ON_GPU_RUNNER) $(BIN)/pytest -n $(JOBS) --dist loadgroup -m gpu_runner $(ARGS)

test-newest-transformers: $(TRANSFORMERS)/installed
	PYTHONPATH=$(abspath $(TRANSFORMERS)) $(BIN)/pytest -n $(JOBS) --dist loadgroup \
		tests/engines -m 'not (vllm or trtllm)' $(ARGS)

test-quick: $(VENV)/dev.ok
	$(BIN)/pytest -m 'not (djl or vllm or browser or slow)' $(ARGS)

test-matrix: $(VENV)/vllm.ok $(DJL)
	$(BIN)/python tools/matrix.py $(ONLY)

test-families: $(LMI_VLLM)/installed
	$(ON_GPU_RUNNER) $(BIN)/pytest tests/trials/families.py $(ARGS)

test-parallel: $(VENV)/vllm.ok
	$(BIN)/pytest tests/trials/one_host.py tests/trials/two_hosts.py $(ARGS)

test-million-rows: $(VENV)/dev.ok
	$(BIN)/pytest -s tests/trials/million_rows.py $(ARGS)

test-recipes: $(AWS_TOOLS)/installed
	$(AWS_TOOLS)/bin/python tools/check_recipes.py

# Both programs call home, so they and the server get a network that has only loopback.
test-coding-agents: export SLOTWISE_NODE_MODULES = $(abspath $(CODING_AGENTS))/node_modules
test-coding-agents: $(VENV)/dev.ok $(CODING_AGENTS)/installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest tests/trials/coding_agents.py $(ARGS)

conformance: export SLOTWISE_SUITES = $(abspath $(SUITES))
conformance: $(VENV)/dev.ok $(SUITES)/installed
	$(BIN)/pytest -s tests/trials/conformance.py $(ARGS)

bfcl: export SLOTWISE_BFCL = $(abspath $(BFCL))
bfcl: $(VENV)/dev.ok $(BFCL)/installed
	$(BIN)/pytest -s tests/trials/bfcl.py $(ARGS)

soak: $(VENV)/vllm.ok $(DJL)
	$(BIN)/pytest tests/trials/thousand_adapters.py tests/trials/soak.py tests/trials/kills.py $(ARGS)

fuzz: export SLOTWISE_FUZZ_MINUTES = $(MINUTES)
fuzz: $(LMI_VLLM)/installed
	$(BIN)/pytest tests/trials/fuzz.py $(ARGS)
	$(ON_GPU_RUNNER) $(BIN)/pytest tests/trials/fuzz.py -m vllm $(ARGS)

fuzz-sentence-models: export SLOTWISE_FUZZ_MINUTES = $(MINUTES)
fuzz-sentence-models: $(VENV)/dev.ok
	$(BIN)/pytest tests/trials/sentence_models.py $(ARGS)

fuzz-adapters: export SLOTWISE_FUZZ_MINUTES = $(MINUTES)
fuzz-adapters: $(VENV)/vllm.ok
	$(BIN)/pytest tests/trials/peft_adapters.py $(ARGS)

# In an environment that has a GPU and the engines to test. It adds only what is missing there.
test-gpu:
	python3 -m pip install '.[torch]' $(TEST_PACKAGES)
	python3 tools/test_gpu.py $(ARGS)

test-trtllm: $(VENV)/dev.ok $(DJL)
	SLOTWISE_NO_SKIPS=1 $(BIN)/pytest -m trtllm $(ARGS)

# In an environment that has TensorRT-LLM and a GPU. It adds only what is missing there.
test-trtllm-gpu: $(DJL)
	python3 -m pip install . $(TEST_PACKAGES)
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

bench: $(RUST_FRONT_END) $(DJL)
	$(BIN)/python -m benchmarks $(ONLY) $(if $(ROUNDS),--rounds $(ROUNDS)) \
		$(if $(AGAINST),--against $(AGAINST))

$(VENV)/serve.ok: pyproject.toml tools/install.sh
	tools/install.sh serve && touch $@

$(VENV)/dev.ok: $(VENV)/serve.ok requirements/dev.txt
	tools/install.sh dev && touch $@

$(VENV)/vllm.ok: $(VENV)/dev.ok
	tools/install.sh vllm && touch $@

$(LMI_VLLM)/installed: $(VENV)/vllm.ok
	tools/install.sh official-vllm $(LMI_VLLM) && touch $@

$(RUST_FRONT_END): $(VENV)/vllm.ok
	$(BIN)/python tools/add_rust_front_end.py $@

$(TRANSFORMERS)/installed: $(VENV)/dev.ok
	tools/install.sh transformers $(TRANSFORMERS) && touch $@

# sagemaker-core imports six without requiring it.
$(AWS_TOOLS)/installed:
	python3 -m venv $(AWS_TOOLS) && $(AWS_TOOLS)/bin/pip install cfn-lint sagemaker-core six && touch $@
$(CODING_AGENTS)/installed:
	npm install --ignore-scripts --prefix $(CODING_AGENTS) @openai/codex @anthropic-ai/claude-code
	touch $@

$(SUITES)/installed: $(VENV)/serve.ok requirements/conformance.txt
	$(BIN)/python -m venv $(SUITES)
	$(SUITES)/bin/pip install --quiet -r requirements/conformance.txt && touch $@

$(BFCL)/installed: $(VENV)/serve.ok requirements/bfcl.txt
	$(BIN)/python -m venv --clear $(BFCL)
	$(BFCL)/bin/pip install --quiet --no-compile -r requirements/bfcl.txt
	$(BFCL)/bin/pip install --quiet --no-compile --no-deps bfcl-eval==2026.3.23 && touch $@

$(DJL): tests/djl_host/pom.xml
	tools/install.sh djl
