# Each target does its own set-up, in .venv. docs/install.md says what that takes and where from.
PYTHON ?= python3
export SENNIT_TARGETS ?= native

venv := $(CURDIR)/.venv/bin
in_venv := PATH="$(venv):$$PATH"

.PHONY: demo test test-portable test-emulated report install wheel lint format clean

demo: install
	$(venv)/sennit demo

# Inductor compiles in-process, since its pool of workers can hold up the exit for minutes.
test:
	$(PYTHON) scripts/bootstrap.py --install --group test
	$(in_venv) scripts/test-cpp build/venv
	$(in_venv) TORCHINDUCTOR_COMPILE_THREADS=1 python -m pytest $(PYTEST_ARGS)

# Hopper's own kernels need sm_90a, so a pack for plain sm_90 has only the portable ones.
test-portable:
	SENNIT_TARGETS=sm_90 $(PYTHON) scripts/bootstrap.py --install --group test
	$(in_venv) TORCHINDUCTOR_COMPILE_THREADS=1 python -m pytest -m gpu -rs $(PYTEST_ARGS)

test-emulated:
	SENNIT_TARGETS=gfx942,gfx950,gfx1250 $(PYTHON) scripts/bootstrap.py --install --group test
	$(in_venv) python -m pytest tests/emulator $(PYTEST_ARGS)

report:
	$(PYTHON) scripts/bootstrap.py --install --group test
	$(in_venv) scripts/gpu-report build/report

install:
	$(PYTHON) scripts/bootstrap.py --install

wheel: SENNIT_TARGETS = release
wheel:
	$(PYTHON) scripts/bootstrap.py
	$(in_venv) python -m pip wheel --no-build-isolation --no-deps -w dist -Cbuild-dir=build/wheel .

lint format:
	$(PYTHON) scripts/bootstrap.py --group lint
	$(in_venv) scripts/$@

clean:
	rm -rf build dist
