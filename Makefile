# Each target does its own set-up, in .venv. docs/install.md says what that takes and where from.
PYTHON ?= python3
export SENNIT_TARGETS ?= native

# PYTHON only makes .venv and has no Sennit, so the scripts that read a variable of that name must not get it.
unexport PYTHON
make_venv := "$(patsubst ~/%,$(HOME)/%,$(PYTHON))" tools/make_venv.py
in_venv := VIRTUAL_ENV="$$PWD/.venv" PATH="$$PWD/.venv/bin:$$PATH"

.PHONY: demo test test-portable test-emulated report install wheel lint format clean

demo: install
	$(in_venv) sennit demo

# Inductor compiles in-process, since its pool of workers can hold up the exit for minutes.
test:
	$(make_venv) --install --group test
	$(in_venv) tools/test-cpp build/venv
	$(in_venv) TORCHINDUCTOR_COMPILE_THREADS=1 python -m pytest $(PYTEST_ARGS)

# Hopper's own kernels need sm_90a, so a pack for plain sm_90 has only the portable ones.
test-portable:
	SENNIT_TARGETS=sm_90 $(make_venv) --install --group test
	$(in_venv) TORCHINDUCTOR_COMPILE_THREADS=1 python -m pytest -m gpu -rs $(PYTEST_ARGS)

test-emulated:
	SENNIT_TARGETS=gfx942,gfx950,gfx1250 $(make_venv) --install --group test
	$(in_venv) python -m pytest tests/emulator $(PYTEST_ARGS)

report:
	$(make_venv) --install --group test
	$(in_venv) tools/gpu-report build/report

install:
	$(make_venv) --install

wheel: SENNIT_TARGETS = release
wheel:
	$(make_venv)
	$(in_venv) python -m pip wheel --no-build-isolation --no-deps -w dist -Cbuild-dir=build/wheel .

lint format:
	$(make_venv) --group lint
	$(in_venv) tools/$@

clean:
	rm -rf build dist
