PYTHON ?= python3
# The cuda extra comes along wherever there is an NVIDIA GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda)
EXTRAS ?= vision $(CUDA)

empty :=
comma := ,
extras = $(subst $(empty) ,$(comma),$(strip $(EXTRAS)))
stamp = .venv/installed-$(extras)

.PHONY: install serve test test-trained lint docs

install: $(stamp)

$(stamp): pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --constraint constraints.txt --editable '.$(if $(extras),[$(extras)])'
	touch $@

serve: install
	.venv/bin/stretto serve $(ARGS)

test:
	$(MAKE) install EXTRAS='dev $(CUDA)'
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not trained' $(ARGS)

.venv/clients/installed: tests/trained/clients/requirements.txt
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --requirement $<
	touch $@

.venv/trl:
	$(MAKE) install
	.venv/bin/pip install --no-deps --target $@ trl==1.20.0

test-trained: .venv/clients/installed .venv/trl
	$(MAKE) install EXTRAS='dev $(CUDA)'
	.venv/bin/pytest -m trained $(ARGS)

lint:
	$(MAKE) install EXTRAS='dev $(CUDA)'
	.ci/lint

docs: install
	.venv/bin/python tests/support/flag_tables.py
