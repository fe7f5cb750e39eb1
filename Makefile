# Every target sets up what it needs under .tools and .venv. Only Python and make are required.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
READY := .venv/.synced
# All but `cuda`, since most machines have no GPU.
EXTRAS := dask formats otel postgres s3
# Some images set this, and then each process that a test starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-differential test-tflite test-diff test-array-api test-gpu test-functions digests fuzz soak overload bench lint format docs install lock

run: $(READY) ## Start the service; pass flags as ARGS="--port 9000"
	$(BIN)/tensorops serve $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(READY) ## Crashes, recoveries and long compiles
	$(BIN)/pytest -q -m "slow and not servers" $(ARGS)

test-gpu: $(READY) ## On a machine with a GPU: the conformance cases and property tests on cuda:0, then its benchmark
	.ci/check-cuda gpu
	$(BIN)/python -m benchmarks cuda

test-functions: $(READY) ## Every float32 of each function, and many more samples against mpmath; it takes a quarter of an hour
	EXHAUSTIVE=1 $(BIN)/pytest -q -s tests/ops/test_functions.py -k 2_ulp $(ARGS)

digests: $(READY) ## Record the bits that `tensorops selftest` checks; CHANGELOG.md must name any that change
	$(BIN)/python tests/compatibility/record_digests.py

RUNS ?= 1000000
fuzz: $(READY) ## Coverage-guided fuzzing of each parser, RUNS inputs in all
	$(UV) pip install --quiet --python .venv atheris
	PYTHONHASHSEED=0 $(BIN)/python tests/fuzz/fuzz.py $(RUNS)

soak: $(READY) ## Ten minutes on one node whose workers are killed, and ten on replicas whose servers are paused and killed
	PYTHONPATH=tests $(BIN)/python tests/load/soak.py $(ARGS)
	.ci/install-servers
	PYTHONPATH=tests $(BIN)/python tests/load/replicas.py $(ARGS)

overload: $(READY) ## /healthz and memory under hostile bodies, and under twice the load that can be served
	PYTHONPATH=tests $(BIN)/python tests/load/overload.py

bench: $(READY) ## Measure against the peers; ARGS="kernels --only where --quick" narrows it
	$(BIN)/python -m benchmarks $(ARGS)

test-differential: ## 20,000 random calls against LiteRT, the TOSA reference model and onnxruntime
	DIFFERENTIAL_CALLS=10000 .ci/check-runtimes tests/differential/test_random_calls.py tests/differential/test_random_layers.py tests/differential/test_ort_layers.py

test-tflite: ## Each .tflite file under MODELS=folder against LiteRT's reference kernels, at every node, with timings
	TFLITE_MODELS="$(or $(MODELS),$(error name a folder, as in make test-tflite MODELS=models))" \
		.ci/check-runtimes tests/differential/test_tflite_models.py -s -k folder

TRIALS ?= 20
test-diff: $(READY) ## Plant TRIALS faults in each twin of some real models, and see which layer diff ranks first
	DIFF_TRIALS=$(TRIALS) DIFF_MODELS=$$($(BIN)/python -c "from benchmarks.suites.models import fetched; \
		print(fetched('tiny', 'resnet18.onnx', 'minilm.onnx'))") \
		.ci/check-runtimes tests/differential/test_planted_faults.py -s $(ARGS)

EXAMPLES ?= 100
test-array-api: $(READY) ## The array API standard's tests; SUITE=folder is a checkout of data-apis/array-api-tests
	$(UV) pip install --quiet --python .venv ndindex pytest-json-report
	cd "$(or $(SUITE),$(error name a checkout, as in make test-array-api SUITE=../array-api-tests))" && \
		PYTHONPATH="$(CURDIR)/tests/conformance" "$(CURDIR)/$(BIN)/python" -m pytest -q -rfEs -p array_api_claims \
		--max-examples $(EXAMPLES) --derandomize --disable-deadline $(or $(ARGS),array_api_tests)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY) ## Write the op reference from the declarations
	$(BIN)/python docs/generate.py

install: $(READY)

# The lock holds versions and hashes but no addresses, so it installs from any index or mirror.
lock: | $(UV) ## Lock again after changing pyproject.toml; ARGS=--upgrade takes newer versions
	$(UV) pip compile --quiet --universal --python-version 3.11 --generate-hashes --group dev $(EXTRAS:%=--extra %) \
		--custom-compile-command "make lock" --output-file requirements.lock pyproject.toml $(ARGS)

$(READY): pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python .venv
	$(UV) pip sync --quiet --compile-bytecode --python .venv requirements.lock
	$(UV) pip install --quiet --no-deps --python .venv --editable .
	$(BIN)/python -m compileall -q array_api client ops schemas service src
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
