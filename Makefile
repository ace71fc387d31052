# Every target sets up its own environment; only Python 3.11 or later, make and g++ are needed.
PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest
EXPORTERS := .venv-exporters
JOBS ?= 2
IN_PARALLEL = -q -n $(JOBS) --dist worksteal
# What Qualcomm's exporter of language models imports.
QUALCOMM_LLAMA := accelerate datasets graphviz lm-eval peft sentencepiece soundfile transformers
# MLX's generator writes what lowering needs, and then fails on a C++ template that the wheel lacks.
MLX_SCHEMA = cd $(VENV)/lib/python3*/site-packages/executorch/backends/mlx/serialization && \
	(PATH=$(abspath $(VENV))/bin:$$PATH python generate.py > /dev/null 2>&1; test -f _generated_serializers.py)
NO_EXTRAS := not models and not backends and not exporters and not browser and not arm

# Without cached bytecode, importing torch and executorch takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-models test-oldest test-backends test-arm test-exporters test-browser lint benchmarks

demo: $(VENV)/.ready
	$(VENV)/bin/ettap demo

test: $(VENV)/.ready
	$(VENV)/bin/pytest $(IN_PARALLEL) -m '(quick or not slow) and $(NO_EXTRAS)'

test-slow: $(VENV)/.ready
	$(VENV)/bin/pytest $(IN_PARALLEL) -m 'slow and not quick and $(NO_EXTRAS)'

test-models: $(VENV)/.models
	$(VENV)/bin/pytest $(IN_PARALLEL) -m models -rP

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest $(IN_PARALLEL) -m core

# Installs Qualcomm's SDK, which accepts its AI Stack License. See docs/backends.md.
test-backends: $(VENV)/.backends $(VENV)/vulkan/.ready
	$(VENV)/bin/pytest $(IN_PARALLEL) -m 'backends and not models'

# XNNPACK's Arm kernels under QEMU. The emulator is installed into the environment.
test-arm: $(VENV)/.ready
	XDG_DATA_HOME=$(abspath $(VENV))/share $(VENV)/bin/ettap setup arm
	$(VENV)/bin/pytest $(IN_PARALLEL) -m arm

# Other people's export commands, unedited. It downloads two small pretrained models.
test-exporters: $(EXPORTERS)/.ready
	$(EXPORTERS)/bin/pytest $(IN_PARALLEL) -m exporters

test-browser: $(VENV)/.ready
	@command -v chromium > /dev/null || { echo "Install chromium: apt-get install chromium"; exit 2; }
	$(VENV)/bin/pytest -q -m browser

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmarks: $(VENV)/.models
	$(VENV)/bin/python -m benchmarks.cost
	$(VENV)/bin/python -m benchmarks.commands
	$(VENV)/bin/python -m benchmarks.crashes
	$(VENV)/bin/python -m benchmarks.scaling
	$(VENV)/bin/python -m benchmarks.large_models
	$(VENV)/bin/python -m benchmarks.accuracy
	$(VENV)/bin/python -m benchmarks.detection build/detection.jsonl
	$(VENV)/bin/python -m benchmarks.operators build/operators.jsonl
	$(VENV)/bin/python -m benchmarks.false_alarms build/false_alarms.jsonl --half held-out
	$(VENV)/bin/ettap setup arm
	$(VENV)/bin/python -m benchmarks.arm_forecast build/arm_forecast.jsonl --half held-out
	$(VENV)/bin/python -m benchmarks.coreml
	$(VENV)/bin/python -m benchmarks.mil_operators
	$(VENV)/bin/python -m benchmarks.recovery
	$(VENV)/bin/python -m benchmarks.budgets
	$(VENV)/bin/python -m benchmarks.kl_limit
	$(VENV)/bin/python -m benchmarks.language_models

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $$(grep '^uv==' constraints.txt)

$(VENV)/.ready: pyproject.toml setup.py constraints.txt | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.models: $(VENV)/.ready
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -c constraints.txt -e '.[models]'
	touch $@

# Without their dependencies: onnxruntime is not needed, OpenVINO's telemetry not wanted, and Arm's
# tools work with a newer numpy than they pin.
$(VENV)/.backends: $(VENV)/.ready
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -c constraints.txt --no-deps \
		onnxruntime-qnn openvino nncf ninja pydot pyparsing \
		tosa-tools ml-dtypes ethos-u-vela ai-ml-sdk-model-converter ai-ml-emulation-layer-for-vulkan
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -c constraints.txt -e '.[coreai]'
	$(MLX_SCHEMA)
	$(VENV)/bin/uv pip install --quiet --python $(VENV) -c constraints.txt $(QUALCOMM_LLAMA)
	touch $@

# A Vulkan driver that needs no GPU, where ettap looks for one. Debian 12's is too old for VGF.
$(VENV)/vulkan/.ready: | $(VENV)/bin/uv
	@command -v micromamba > /dev/null || { echo "Install micromamba, to get lavapipe."; exit 2; }
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels -c conda-forge \
		mesa-lavapipe=26.2.3 libvulkan-loader=1.4.341.0
	touch $@

$(OLDEST)/.ready: pyproject.toml setup.py constraints-oldest.txt | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(OLDEST)
	$(VENV)/bin/uv pip install --quiet --python $(OLDEST) -c constraints-oldest.txt -e '.[test]'
	touch $@

# optimum-executorch pins an older transformers. Ultralytics comes without its platform's client.
$(EXPORTERS)/.ready: pyproject.toml setup.py constraints.txt | $(VENV)/bin/uv
	$(PYTHON) -m venv --without-pip $(EXPORTERS)
	grep -Ev '^(transformers|huggingface.hub|tokenizers)==' constraints.txt > $(EXPORTERS)/pins.txt
	$(VENV)/bin/uv pip install --quiet --python $(EXPORTERS) -c $(EXPORTERS)/pins.txt -e '.[test]' \
		optimum-executorch==1.1.0 transformers==5.0.0rc1 matplotlib opencv-python-headless torchvision
	$(VENV)/bin/uv pip install --quiet --python $(EXPORTERS) --no-deps ultralytics==8.4.190
	touch $@
