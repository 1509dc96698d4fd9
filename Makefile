PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Many tests mostly wait for a server or a schedule, so two files run at a time.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
WITH_QNN := .venv/.installed-qnn
# A user's environment, on an older ExecuTorch and without opgap.
OLDER := .venv/older/.installed
# uv is only the faster installer. It does not read pip's settings, so pip is the fallback.
pip_install = $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(1) \
	|| $(BIN)/python -m pip install $(1)
# The Arm emulator, in a cache of its own.
EMULATOR := .venv/emulator/.installed

# The schema of JUnit files. pytest's source has a copy.
JUNIT := .venv/junit-10.xsd

.PHONY: emulator junit older run test test-all test-big bench lint install lock

run: $(INSTALLED)
	$(BIN)/opgap run configs/demo.yaml

test: lint $(WITH_QNN)
	$(PYTEST) -m "not system and not big"

test-all: lint $(WITH_QNN) $(OLDER) $(EMULATOR) $(JUNIT)
	$(PYTEST) -m "not big"

test-big: $(WITH_QNN)
	$(PYTEST) -m big -o faulthandler_timeout=0

bench: $(INSTALLED) $(if $(PARTS),,test-big)
	$(BIN)/python -m benchmarks $(PARTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "opgap needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$$(grep '^uv==' requirements.lock)"
	grep -v '^onnxruntime' requirements.lock > .venv/without-qnn.txt
	$(call pip_install,-r .venv/without-qnn.txt -e .)
	@# Where Python may not write bytecode, every command would compile opgap again.
	$(BIN)/python -m compileall -q src artifacts configs flows tasks
	touch $@

# Qualcomm's libraries have their own licence, so only the tests bring them in.
$(WITH_QNN): $(INSTALLED)
	$(call pip_install,-r requirements.lock)
	touch $@

older: $(OLDER)

$(OLDER): tests/older-environment.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

emulator: $(EMULATOR)

$(EMULATOR): $(INSTALLED)
	OPGAP_CACHE=$(@D) $(BIN)/opgap setup arm --llm
	touch $@

junit: $(JUNIT)

$(JUNIT): | $(INSTALLED)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary pytest --dest .venv/sources \
		"$$(grep '^pytest==' requirements.lock)"
	tar -xzf .venv/sources/pytest-*.tar.gz --wildcards --strip-components 3 -C .venv '*/$(@F)'

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml -o requirements.lock
