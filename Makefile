PYTHON ?= python3
# The release that the tests run on. For the newest: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Test processes. One more than there are cores is fastest, since some tests wait for timeouts.
JOBS ?= 3

# For `make compat` and `make test-remote`, whose environments come from conda-forge. mamba and conda work too.
CONDA ?= micromamba
MINIO := .compat/s3/bin/minio
# Installs for the Python that it is given. `make test UV=uv` is faster, but torch always comes through pip.
install = $(if $(UV),$(UV) pip install --python $(1),$(1) -m pip install) -q

.PHONY: demo test test-quick test-remote lint compat compat-oldest compat-newest compat-batchgenerators \
	benchmark benchmark-quick benchmark-remote

demo: .venv/.installed
	$(BIN)/torchrun --nproc-per-node $$($(BIN)/python -c 'import torch; print(min(2, torch.cuda.device_count()) or 2)') \
		--master-addr 127.0.0.1 --local-addr 127.0.0.1 examples/train_ddp.py $(if $(DATA),--data "$(DATA)")

test: .venv/.installed-dev .venv/.installed-nnunet
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

test-quick: .venv/.installed-dev .venv/.installed-nnunet
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not slow"

# The tests start the S3 server themselves, on 127.0.0.1. Once it is installed, `make test` runs them too.
test-remote: .venv/.installed-dev $(MINIO)
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal tests/remote

$(MINIO):
	$(CONDA) create -q -y -p "$(CURDIR)/.compat/s3" -c conda-forge minio-server

compat: compat-oldest compat-newest compat-batchgenerators

compat-batchgenerators: .venv/.installed-dev .venv/.installed-nnunet
	$(call install,$(BIN)/python) --upgrade --no-deps --target .compat/batchgenerators batchgeneratorsv2==0.3.2
	PYTHONPATH="$(CURDIR)/.compat/batchgenerators" $(BIN)/pytest -q tests/nnunet/test_nnunet_forms.py

compat-oldest compat-newest: compat-%: .compat/%/.installed
	.compat/$*/bin/python -m pytest -q -n $(JOBS) --dist worksteal $(COMPAT_TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-peers
	$(BIN)/python -m benchmarks

benchmark-remote: .venv/.installed-peers $(MINIO)
	$(BIN)/python -m benchmarks.remote

benchmark-quick: .venv/.installed-peers
	$(BIN)/python -m benchmarks --quick

COMPAT_TESTS := examples tests/test_systems.py tests/workers/test_stalls.py tests/test_released.py \
	tests/remote/test_remote_reading.py
FROM_CONDA.oldest := python=3.10 pytorch-cpu=2.1 "numpy<2"
FROM_CONDA.newest := python=3.14 pytorch-cpu
FROM_PIP.oldest := torchio==0.20.0 "numpy<2"

.compat/%/.installed: pyproject.toml
	test -d .compat/$*/conda-meta || $(CONDA) create -q -y -p "$(CURDIR)/.compat/$*" -c conda-forge pip $(FROM_CONDA.$*)
	$(call install,.compat/$*/bin/python) -e ".[remote,test]" $(FROM_PIP.$*)
	touch $@

.venv/.installed-torch: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "$(TORCH)"
	touch $@

.venv/.installed: .venv/.installed-torch
	$(call install,$(BIN)/python) -e .
	touch $@

.venv/.installed-dev: .venv/.installed-torch
	$(call install,$(BIN)/python) -e ".[dev]"
	touch $@

# nnU-Net's own requirements would bring another torch, for torchvision. Only its commands need that.
.venv/.installed-nnunet: .venv/.installed-torch
	$(call install,$(BIN)/python) connected-components-3d future scikit-image scikit-learn seaborn yacs
	$(call install,$(BIN)/python) --no-deps nnunetv2==2.8.1 acvl_utils batchgenerators batchgeneratorsv2==0.3.6 \
		dynamic-network-architectures fft-conv-pytorch
	touch $@

.venv/.installed-peers: .venv/.installed .venv/.installed-nnunet
	$(call install,$(BIN)/python) -e ".[hdf5,remote,zarr]" monai nilearn psutil
	touch $@
