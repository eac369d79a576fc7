#!/usr/bin/env bash
# build.sh FOLDER: build the stand-in in FOLDER/lib, for the onnxruntime-gpu and the CUDA headers that pip put in FOLDER.
set -euo pipefail
source=$(cd "$(dirname "$0")" && pwd)
cd "$1"
mkdir -p lib
rm -rf nvidia/cu13/lib  # the real runtime came with the headers, and onnxruntime would preload it

# Each function that the provider imports succeeds and does nothing, unless cuda.cc defines it.
nm --dynamic --undefined-only onnxruntime/capi/libonnxruntime_providers_cuda.so |
  sed -nE 's/^ +U ((__)?cu[A-Za-z0-9_]+).*/extern "C" __attribute__((weak)) int \1() { return 0; }/p' > lib/rest.cc

# The provider asks for each function under the version of the library that really has it.
cat > lib/versions.map <<'MAP'
libcudart.so.13 { global: cuda*; __cuda*; };
libcublasLt.so.13 { global: cublasLt*; };
libcublas.so.13 { global: cublas[A-KM-Z]*; };
MAP
"${CXX:-g++}" -std=c++17 -O1 -Wall -shared -fPIC -isystem nvidia/cu13/include "$source/cuda.cc" lib/rest.cc \
  -Wl,--version-script=lib/versions.map,-soname,libcudart.so.13 -o lib/libcudart.so.13
for name in libcublas.so.13 libcublasLt.so.13 libcurand.so.10 libcuda.so.1; do
  ln -sf libcudart.so.13 "lib/$name"
done

# cuDNN lies apart, so that a machine can lack it.
mkdir -p cudnn
"${CXX:-g++}" -Wall -shared -fPIC "$source/cudnn.cc" -o cudnn/libcudnn.so
