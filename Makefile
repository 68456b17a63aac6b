# Each target does its own set-up: all that it needs is Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
TORCH := torch==2.13.0 transformers
# The tests start hundreds of Pythons, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-torch test-torch-slow test-tensorflow test-libraries test-language test-genai lint docs bench wheels setup

demo: setup
	$(BIN)/sdk demo

test:
	$(MAKE) -j2 lint test-torch
	$(BIN)/pytest -n auto --dist worksteal

# MXNet's last release needs a NumPy that needs Python 3.11.
test-slow: setup test-torch test-torch-slow test-tensorflow test-libraries test-language test-genai
	.venv-torch/bin/pip install --quiet $(TORCH)
	$(UV) venv --allow-existing --python 3.11 .venv-mxnet
	$(UV) pip install --python .venv-mxnet mxnet==1.9.1 'numpy<1.24'
	EXPORT_PYTHON=$(CURDIR)/.venv-torch/bin/python MXNET_PYTHON=$(CURDIR)/.venv-mxnet/bin/python \
		$(BIN)/pytest -n auto -m slow

# The frameworks are gigabytes each, so they stay out of uv.lock and .venv.
test-torch: FRAMEWORK := torch==2.13.0
test-tensorflow: FRAMEWORK := tensorflow-cpu tf2onnx
test-libraries: FRAMEWORK := magika rapidocr-onnxruntime
test-language: FRAMEWORK := torch 'optimum-onnx[onnxruntime]' piper-tts scipy soundfile
test-genai: FRAMEWORK := torch transformers onnxruntime-genai onnx-ir scipy
test-torch test-tensorflow test-libraries test-language test-genai: test-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet pytest $(FRAMEWORK) -e ./core -e ./sdk -e ./plugins/llvm
	.venv-$*/bin/pytest tests/frameworks/$*_cases.py

# On the newest PyTorch, for which timm's torchvision is built.
test-torch-slow:
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/pip install --quiet pytest pytest-xdist expecttest torch torchvision timm transformers -e ./core -e ./sdk -e ./plugins/llvm
	.venv-timm/bin/pytest -n auto -m "not gpu" tests/frameworks/torch_*.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python docs/reference.py

bench: $(UV)
	$(UV) sync --locked --inexact --all-packages --group bench
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet $(TORCH) onnx onnxruntime platformdirs
	.venv-torch/bin/python benchmarks/models.py
	$(BIN)/python benchmarks/cpu.py
	$(BIN)/python benchmarks/cpu.py --unseen
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/compile.py
	$(BIN)/python benchmarks/startup.py

wheels: $(UV)
	$(UV) build --all-packages

setup: $(UV)
	$(UV) sync --locked --inexact --all-packages

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
