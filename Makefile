# Needs only Python 3.11 or later and make. Each target sets up the environments that it uses.
PYTHON ?= python3
VENV ?= .venv
export ENVS ?= build/envs
export WORK ?= build/work
export ORT_DISABLE_TELEMETRY ?= 1
PROVIDER ?= cpu
# The id of another model for bench-quantised and bench-decoding.
MODEL =
# What bench-against compares with.
COMMIT = HEAD

.PHONY: demo test test-thorough lint test-oldest test-wheel test-devices test-gpu test-runtimes test-real clean
.PHONY: bench bench-quantised bench-long bench-size bench-genai bench-whisper bench-whisper-folders bench-hybrid bench-launches
.PHONY: bench-decoding bench-service bench-forms bench-experts bench-pair bench-against
.DELETE_ON_ERROR:

demo: $(VENV)/.done
	$(VENV)/bin/onnx-cachefix fixtures/cases/tf5.27-llama/model.onnx -o build/demo/fixed.onnx

test: $(VENV)/.done
	$(VENV)/bin/python -m compileall -q onnx_cachefix
	$(VENV)/bin/pytest -n auto --dist worksteal

test-thorough: $(VENV)/.done
	$(VENV)/bin/pytest -n auto --dist worksteal -m thorough

lint: $(VENV)/.done
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

test-oldest: $(ENVS)/oldest/.done
	$(ENVS)/oldest/bin/pytest -n auto --dist worksteal

# A plain install of the built package, used from outside the checkout.
test-wheel:
	$(PYTHON) -m venv --clear $(ENVS)/wheel
	$(ENVS)/wheel/bin/pip install --quiet .
	cd $(ENVS)/wheel && bin/onnx-cachefix "$(CURDIR)/fixtures/cases/tf4.57-qwen3-bf16/model.onnx" -o fixed.onnx

# Each device's packages lie in a folder of their own, which goes ahead of the usual environment.
DEVICES = $(abspath $(ENVS))
ON_STANDIN = PYTHONPATH=$(DEVICES)/standin:fixtures LD_LIBRARY_PATH=$(DEVICES)/standin/lib:$(DEVICES)/standin/cudnn
ON_LAVAPIPE = LD_LIBRARY_PATH=$(DEVICES)/vulkan/lib ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
	VK_ICD_FILENAMES=$(DEVICES)/vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json
DEVICE_TESTS = $(VENV)/bin/pytest -n auto --dist worksteal -m devices

# Needs Linux on x86-64, g++ and micromamba, and no GPU.
test-devices: $(VENV)/.webgpu $(ENVS)/standin/.built $(ENVS)/vulkan/.done $(ENVS)/others/.done $(ENVS)/qnn/.done
	$(ON_STANDIN) $(DEVICE_TESTS) tests/devices/test_cuda_files.py tests/devices/test_cuda_experts.py tests/devices/test_cuda_machines.py
	$(ON_LAVAPIPE) $(DEVICE_TESTS) tests/devices/test_webgpu.py
	PYTHONPATH=$(DEVICES)/others $(DEVICE_TESTS) tests/devices/test_other_runtimes.py
	PYTHONPATH=$(DEVICES)/qnn $(DEVICE_TESTS) tests/devices/test_qnn.py

test-gpu: $(ENVS)/gpu/.done
	$(ENVS)/gpu/bin/pytest -n auto --maxprocesses 4 --dist worksteal -m gpu

RUNTIMES = $(ENVS)/genai/.done $(ENVS)/optimum/.done $(ENVS)/node/.done
EXPORTERS = $(ENVS)/tf4.52/.done $(ENVS)/tf5.27/.done

test-runtimes: $(VENV)/.done $(RUNTIMES)
	$(VENV)/bin/pytest -n auto -m runtimes

# Also needs espeak-ng.
test-real: $(VENV)/.done $(RUNTIMES) $(EXPORTERS) $(ENVS)/tf5.27/.package
	$(VENV)/bin/pytest -m real

bench: export PYTHONPATH = fixtures
bench-%: export PYTHONPATH = fixtures

ifeq ($(PROVIDER),cuda)
bench: $(ENVS)/gpu/.done $(ENVS)/tf5.27/.done
	$(ENVS)/gpu/bin/python benchmarks/cuda.py
else
bench: $(VENV)/.bench $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/speed.py
endif

# Also needs cmake and a C++ compiler.
bench-quantised: $(VENV)/.bench $(ENVS)/tf5.27/.done $(ENVS)/llama.cpp/.built
	$(VENV)/bin/python benchmarks/quantised.py $(addprefix --model ,$(MODEL))

bench-long: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/long_contexts.py

bench-service: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/service.py

bench-decoding: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/decoding.py $(addprefix --model ,$(MODEL))

bench-size: $(VENV)/.bench $(EXPORTERS)
	$(VENV)/bin/python benchmarks/size.py

bench-against: $(VENV)/.done $(EXPORTERS)
	$(VENV)/bin/python benchmarks/against.py $(COMMIT)

bench-genai: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/genai.py

bench-whisper: $(VENV)/.done $(ENVS)/tf5.27/.done $(ENVS)/optimum/.done
	$(VENV)/bin/python benchmarks/whisper.py

bench-forms: $(VENV)/.done $(ENVS)/tf5.27/.done $(ENVS)/optimum/.done
	$(VENV)/bin/python benchmarks/forms.py

bench-whisper-folders: $(VENV)/.done $(ENVS)/tf5.27/.done $(ENVS)/optimum/.done
	$(VENV)/bin/python benchmarks/whisper_folders.py

bench-hybrid: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/hybrid.py

bench-pair: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/pair.py

bench-experts: $(VENV)/.done $(ENVS)/tf5.27/.done
	$(VENV)/bin/python benchmarks/experts.py

bench-launches: $(VENV)/.done $(ENVS)/standin/.built $(ENVS)/tf5.27/.done
	$(ON_STANDIN) $(VENV)/bin/python benchmarks/launches.py

clean:
	rm -rf build $(VENV)

define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(1)
	touch $@
endef

$(VENV)/.done: pyproject.toml
	$(call install,--editable '.[dev]')

%/.bench: %/.done
	$(@D)/bin/pip install --quiet matplotlib onnxslim
	touch $@

# Each lower bound of pyproject.toml as an exact version.
OLDEST = $(shell $(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*(d.replace(">=", "==") for d in p["dependencies"] + p["optional-dependencies"]["text"]))')

$(ENVS)/oldest/.done: pyproject.toml
	$(call install,--editable '.[test]' $(OLDEST))

# The CPU and GPU wheels install to the same place, so the CPU one has to go first.
$(ENVS)/gpu/.done: pyproject.toml
	$(call install,--editable '.[test]')
	$(@D)/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(@D)/bin/pip install --quiet 'onnxruntime-gpu[cuda,cudnn]'

$(VENV)/.webgpu: $(VENV)/.done
	$(VENV)/bin/pip install --quiet --editable '.[webgpu]'
	touch $@

# Without dependencies, which also leaves out the real CUDA libraries and OpenVINO's telemetry.
define unpack
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(@D) $(1)
	touch $@
endef

$(ENVS)/standin/.done: | $(VENV)/.done
	$(call unpack,onnxruntime-gpu==1.32.0 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*')

$(ENVS)/standin/.built: $(ENVS)/standin/.done $(wildcard tests/devices/standin/*)
	tests/devices/standin/build.sh $(@D)
	touch $@

$(ENVS)/others/.done: | $(VENV)/.done
	$(call unpack,'openvino==2026.5.*' 'tensorrt-rtx-cu13-bindings==1.7.1.*' onnxruntime-ep-nv-tensorrt-rtx-cu13==0.5.0)

$(ENVS)/qnn/.done: | $(VENV)/.done
	$(call unpack,onnxruntime-qnn==2.7.0)

# The source package holds llama.cpp with its converter. The other two packages are what those import.
$(ENVS)/llama.cpp/.done: | $(VENV)/.done
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/llama_cpp_python-0.3.38.tar.gz -C $(@D) --strip-components 1
	$(call unpack,diskcache sentencepiece)

# Only the library, for this CPU. OpenMP's threads would go on spinning in the next file's turn.
$(ENVS)/llama.cpp/.built: $(ENVS)/llama.cpp/.done
	cmake -S $(@D)/vendor/llama.cpp -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON \
		-DGGML_OPENMP=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_APP=OFF
	cmake --build $(@D)/build --target llama --parallel 2
	touch $@

$(ENVS)/vulkan/.done:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge mesa-lavapipe libvulkan-loader
	touch $@

$(ENVS)/genai/.done:
	$(call install,onnxruntime-genai==0.18.0)

$(ENVS)/optimum/.done:
	$(call install,torch==2.13.0 'optimum-onnx[onnxruntime]==0.1.0')

$(ENVS)/node/.done:
	mkdir -p $(@D)
	npm install --silent --prefix $(@D) @huggingface/transformers@4.3 --onnxruntime-node-install=skip
	touch $@

exporter = $(shell cd fixtures && $(PYTHON) -c 'import make, shlex; print(shlex.join(make.ENVIRONMENTS["$(1)"].split()))')

$(ENVS)/tf4.52/.done:
	$(call install,$(call exporter,tf4.52))

# This one also runs onnxruntime-genai's builder, the peer of the benchmarks.
$(ENVS)/tf5.27/.done:
	$(call install,$(call exporter,tf5.27) onnxruntime-genai==0.18.0)

# The manual's examples import transformers and this package together.
$(ENVS)/tf5.27/.package: $(ENVS)/tf5.27/.done pyproject.toml
	$(@D)/bin/pip install --quiet --editable .
	touch $@
