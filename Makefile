BIN := .venv/bin
# Replicas on the emulator start the `python` that PATH gives.
export PATH := $(CURDIR)/$(BIN):$(PATH)
UV = $(shell command -v uv || echo .tools/uv/bin/uv)

.PHONY: install demo demo-vertex image test test-parity test-examples test-browser test-doctor frameworks test-frameworks buckets test-buckets test-mlflow test-image test-kubernetes test-node test-gpu-image test-oldest test-wheel bench chaos lint

install: .venv/installed

.venv/installed: pyproject.toml $(wildcard constraints/*.txt)
	scripts/install.sh

demo: install
	$(BIN)/python pipelines/penguin/pipeline.py

demo-vertex: install
	$(BIN)/python pipelines/penguin/pipeline.py --backend vertex --emulate --out out/penguin-vertex

image:
	scripts/build-image.sh

test-image: image
	scripts/test-image.sh

# The tests also wait, so more of them than there are cores run at once.
test: install
	$(BIN)/pytest -n 3 --dist worksteal -m "not browser"

test-examples: install
	$(BIN)/pytest -n 2 tests/examples pipelines/script

test-parity: install
	$(BIN)/pytest -n 2 --dist worksteal tests/parity $(PARITY_OPTIONS)

test-browser: install
	$(BIN)/pytest -m browser tests/unit/test_report.py

test-doctor: install
	$(BIN)/pytest -n 2 --dist worksteal tests/doctor

frameworks: .tools/frameworks/installed

# About 8 GB, most of it PyTorch's CUDA libraries.
.tools/frameworks/installed: pyproject.toml $(wildcard constraints/*.txt) | install
	VENV=$(@D) TFX_LINE=1.16 scripts/install.sh --requirement tests/frameworks/requirements.txt --constraint constraints/frameworks.txt

test-frameworks: frameworks
	scripts/test-frameworks.sh $(FRAMEWORKS_OPTIONS)

buckets: install
	scripts/install-buckets.sh

test-buckets: buckets
	$(BIN)/pytest -n 3 --dist worksteal tests/buckets

# The server has an environment of its own, as its dependencies do not fit TFX's.
.tools/mlflow/bin/mlflow: | install
	$(UV) venv --quiet --clear --python $(BIN)/python .tools/mlflow
	$(UV) pip install --quiet --python .tools/mlflow/bin/python mlflow==3.18.2

test-mlflow: .tools/mlflow/bin/mlflow
	$(BIN)/pytest tests/tracking

test-kubernetes: install
	scripts/test-kubernetes.sh

test-node: buckets
	scripts/install-node.sh
	$(BIN)/python -m tests.node.sandbox $(BIN)/pytest -p no:cacheprovider tests/node $(NODE_OPTIONS)

test-gpu-image:
	IMAGE=tfx-flock-gpu-test scripts/build-image.sh --build-arg 'TENSORFLOW=tensorflow[and-cuda]'
	IMAGE=tfx-flock-gpu-test STUB_DRIVER=1 scripts/test-image.sh tests/gpu_image

test-oldest: install
	scripts/test-oldest.sh

test-wheel: install
	scripts/test-wheel.sh

.tools/ray: | install
	$(UV) venv --quiet --python $(BIN)/python $@
	$(UV) pip install --quiet --python $@/bin/python 'ray[tune]==2.60.1'

.tools/syne-tune: | install
	$(UV) venv --quiet --python $(BIN)/python $@
	$(UV) pip install --quiet --python $@/bin/python syne-tune==0.16.0 huggingface_hub

bench: buckets frameworks .tools/ray
	$(BIN)/python -m benchmarks.run
	.tools/frameworks/bin/python -m benchmarks.run torch_step

chaos: buckets
	$(BIN)/python -m benchmarks.chaos

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
