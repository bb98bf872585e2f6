# Each target sets up what it needs. ARGS is passed on, as in `make serve ARGS="--prefill 2"`.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PROTOS_OUT ?= .
PROTOC_PYTHON ?= $(BIN)/python
MODELS := HuggingFaceTB/SmolLM2-135M-Instruct ibm-granite/granite-4.0-350m
SLOW := tests/agents tests/chaos tests/kubernetes tests/e2e/test_scaling.py tests/e2e/test_granite.py
ON_VLLM := tests/workers/engines/vllm tests/contract tests/chaos/test_vllm.py tests/e2e/test_granite.py \
	tests/orchestrator/chat/grammar \
	tests/orchestrator/chat/tool_formats/test_answer_grammar.py tests/orchestrator/chat/tool_formats/dsml/test_grammar.py \
	tests/orchestrator/chat/tool_formats/tagged/test_against_vllm.py
ON_SGLANG := tests/workers/engines/sglang tests/contract tests/e2e/test_sglang.py tests/e2e/test_granite.py
# The tests of a tool that cannot be installed skip, with the reason.
TOOLS := $(if $(shell command -v npm),.tools/agents/.installed) \
	$(if $(shell command -v micromamba),.tools/kubernetes/.installed)
BUILDS_IMAGES = $(shell [ "$$(id -u)" = 0 ] && command -v buildah > /dev/null && command -v mmdebstrap)
# Does nothing unless the C has changed. Without a compiler it says so, and models run on torch.
BUILD_KERNELS := -m workers.engines.torch.kernels.build
# Without compiled files, every process that a test starts spends seconds on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install install-tools install-vllm install-sglang install-lm-eval install-peers lint test test-slow test-vllm test-vllm-v2 test-vllm-newest test-sglang test-install test-image test-full test-gpu soak bench protos

# Even a first, short chat crosses the handoff here; `baton serve` alone computes short prompts where they decode.
serve: .venv/.serve
	-$(BIN)/python $(BUILD_KERNELS)
	$(BIN)/baton serve --handoff always $(ARGS)

install: .venv/.test .venv/.model
	-$(BIN)/python $(BUILD_KERNELS)

install-tools: $(TOOLS)

install-vllm: .venv-vllm/.serve .venv-vllm/.model
	-.venv-vllm/bin/python $(BUILD_KERNELS)

install-sglang: .venv-sglang/.serve .venv-sglang/.model

install-lm-eval: .tools/lm-eval/.installed

install-peers: .tools/llama-cpp/.installed .tools/peers/.installed

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install
	$(BIN)/pytest -m "not full" -n 2 --dist loadfile $(addprefix --ignore ,$(SLOW)) $(ARGS)

# A short pass through the suites that need agents, Kubernetes, a browser or many processes.
test-slow: install install-tools
	$(BIN)/pytest -m "not full" $(SLOW) $(ARGS)

test-vllm: install-vllm
	.venv-vllm/bin/python -m pytest $(ON_VLLM) -k "not torch" $(ARGS)

# V4's cache under the newest release's scheduler, whose source comes ahead of the CPU build.
test-vllm-newest: install-vllm
	VLLM_TARGET_DEVICE=cpu PYTHONPATH=$(CURDIR)/.venv-vllm/official/site .venv-vllm/bin/python -m pytest \
		$(addprefix tests/workers/engines/vllm/test_v4_,cache.py conversations.py drafters.py tiers.py) $(ARGS)

# The workers' tests again, on the model runner of GPUs. The variables are V2_RUNNER's, in tests/support.
ON_V2_RUNNER = VLLM_USE_V2_MODEL_RUNNER=1 TRITON_INTERPRET=1 PYTHONPATH=$(CURDIR):$(CURDIR)/tests/support/v2_runner \
	.venv-vllm/bin/python
test-vllm-v2: install-vllm
	$(ON_V2_RUNNER) -m pytest $(addprefix tests/workers/engines/vllm/test_,v2_runner.py workers.py) $(ARGS)
	$(ON_V2_RUNNER) -m pytest $(addprefix tests/workers/engines/vllm/test_speculation,.py _limits.py) $(ARGS)

test-sglang: install-sglang
	.venv-sglang/bin/python -m pytest $(ON_SGLANG) -k sglang $(ARGS)

# Installs as users do, outside the checkout and without constraints.txt, and serves from there.
test-install: install
	tests/project/install.sh wheel $(ARGS)

IMAGES ?= $(CURDIR)/.tools/images
test-image: install install-vllm install-sglang
	$(if $(BUILDS_IMAGES),tests/image/build.sh $(IMAGES))
	IMAGES=$(if $(BUILDS_IMAGES),$(IMAGES)) $(BIN)/pytest tests/image $(ARGS)

test-full: install install-tools install-vllm install-sglang install-lm-eval
	$(BIN)/pytest
	$(MAKE) test-vllm test-vllm-v2 test-vllm-newest test-sglang test-install test-image
	$(MAKE) test-gpu PYTHON=.venv-vllm/bin/python ARGS="-k vllm"
	$(MAKE) test-gpu PYTHON=.venv-sglang/bin/python ARGS="-k sglang"
	tests/project/install.sh lowest
	tests/project/install.sh git

# Installs nothing. It uses PYTHON if you name one or there is no .venv, and skips the parts that lack a package.
test-gpu:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/pytest)),$(BIN)/python,$(PYTHON)) \
		-m pytest -p tests.support.gpu_report -q -rfE --tb=short --disable-warnings \
		--continue-on-collection-errors tests/gpu $(ARGS)

soak: install
	$(BIN)/python -m tests.proof.soak
	$(BIN)/python -m tests.chaos.soak

bench: install install-vllm install-peers
	$(BIN)/python -m benchmarks.peers $(ARGS)

protos:
	$(PROTOC_PYTHON) -m grpc_tools.protoc -I. $(addsuffix _out=$(PROTOS_OUT),--python --pyi --grpc_python) protos/*.proto

.venv/.serve: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.test: .venv/.serve
	$(PIP) --editable '.[test]'
	touch $@

# Tests cannot reach a network, so the models come first.
.venv/.model .venv-vllm/.model .venv-sglang/.model: %/.model: Makefile | %/.serve
	$*/bin/python -c "from workers.checkpoint.files import locate; [locate(name, weights=True) for name in '$(MODELS)'.split()]"
	touch $@

.venv-vllm/.serve: pyproject.toml tests/workers/engines/vllm/install.sh tests/workers/engines/vllm/wheel.txt
	tests/workers/engines/vllm/install.sh .venv-vllm $(PYTHON)
	touch $@

.venv-sglang/.serve: pyproject.toml $(addprefix tests/workers/engines/sglang/,install.sh requirements.txt absent_kernels.py)
	tests/workers/engines/sglang/install.sh .venv-sglang $(PYTHON)
	touch $@

.tools/agents/.installed: tests/agents/package.json
	mkdir -p $(@D) && cp $< $(@D)/
	npm install --prefix $(@D) --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@

.tools/lm-eval/.installed: tests/evaluation/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# The benchmark leaves out a peer that cannot be installed.
.tools/llama-cpp/.installed .tools/peers/.installed: .tools/%/.installed: benchmarks/peers/install.sh benchmarks/peers/requirements.txt
	-$< $* $(PYTHON)

.tools/kubernetes/.installed: tests/kubernetes/install.sh
	$<
	touch $@
