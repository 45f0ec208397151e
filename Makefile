# Everything here needs only Python 3.11+, git and make.
PYTHON ?= python3
GIVEN_PATH := $(PATH)
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin

# uv picks the build of torch that suits the machine, unless pip is pointed at local wheels.
TORCH := $(if $(PIP_FIND_LINKS),$(addprefix --find-links ,$(PIP_FIND_LINKS)),--torch-backend auto)
INSTALLED := .venv/.installed
ON_CPU := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
ON_A_GPU := $(patsubst %,tests/engine/test_%.py,engine families kernel sampling states)
ON_A_GPU += tests/training tests/verifiers tests/runtime

.PHONY: run test test-slow test-gpu test-vllm test-lowest tools lint pins docs

run: $(INSTALLED)
	.venv/bin/dvc repro
	@echo 'The report is reports/report.html'

test: $(INSTALLED)
	$(ON_CPU) .venv/bin/pytest --numprocesses 2 --dist loadfile

test-slow: $(INSTALLED)
	$(ON_CPU) .venv/bin/pytest -m slow --numprocesses 2 --dist loadgroup --durations 20

LOWEST := .tools/lowest
test-lowest: PATH := $(CURDIR)/$(LOWEST)/bin:$(PATH)
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST) && $(LOWEST)/bin/pip install --quiet uv
	uv pip compile $(TORCH) --resolution lowest-direct --extra all pyproject.toml \
		--annotation-style line | grep 'via.*branchwise' > $(LOWEST)/lowest.txt
	uv pip install --python $(LOWEST) --constraint $(LOWEST)/lowest.txt $(TORCH) \
		--compile-bytecode --editable '.[all,test]'
	$(ON_CPU) pytest --numprocesses 2 --dist loadfile

# These two use the Python on your PATH, as a GPU's or vLLM's environment has its own torch.
test-gpu test-vllm: PATH := $(GIVEN_PATH)
test-gpu:
	$(PYTHON) -m branchwise doctor
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses auto --maxprocesses 12 $(ON_A_GPU)
	$(PYTHON) benchmarks/gpu.py

test-vllm:
	$(PYTHON) -c 'import vllm'
	$(PYTHON) -m pytest -m vllm tests/engine/test_backends.py tests/engine/test_vllm.py

# The real servers and checkers that some tests use.
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
tools:
	test -x .tools/bin/llama-server || $(CONDA) $(CURDIR)/.tools 'llama.cpp=*=cpu*' seaweedfs actionlint
	@# Apart, as Ollama crashes if it finds llama.cpp's build of ggml.
	test -x .tools/ollama/bin/ollama || $(CONDA) $(CURDIR)/.tools/ollama 'ollama=*=cpu*'
	ln -sf ../ollama/bin/ollama .tools/bin/ollama

lint: $(INSTALLED)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: $(INSTALLED)
	.venv/bin/python docs/reference.py > docs/settings.md
	.venv/bin/python docs/command_reference.py > docs/commands.md
	.venv/bin/python docs/result_tables.py

# Pins what is installed now. Upgrade a package in .venv, run the tests, then run this.
pins: $(INSTALLED)
	.venv/bin/uv pip freeze --python .venv --exclude-editable --exclude pip \
		| sed 's/+.*//' > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	test -x .venv/bin/uv || .venv/bin/python -m pip install --quiet --constraint constraints.txt uv
	.venv/bin/uv pip install --python .venv --constraint constraints.txt $(TORCH) \
		--compile-bytecode --editable '.[all,dev]'
	touch $@
