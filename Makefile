PYTHON ?= python3
# The release that the tests run on. For the newest: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.installed
	$(BIN)/torchrun --nproc-per-node $$($(BIN)/python -c 'import torch; print(min(2, torch.cuda.device_count()) or 2)') \
		--master-addr 127.0.0.1 --local-addr 127.0.0.1 examples/train_ddp.py $(if $(DATA),--data "$(DATA)")

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-peers
	$(BIN)/python -m benchmarks

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

# nnU-Net's own requirements would bring another torch.
.venv/.installed-peers: .venv/.installed
	$(BIN)/python -m pip install -q future monai nilearn psutil scikit-image connected-components-3d yacs
	$(BIN)/python -m pip install -q --no-deps nnunetv2==2.8.1 acvl_utils batchgenerators batchgeneratorsv2 \
		dynamic-network-architectures fft-conv-pytorch
	touch $@
