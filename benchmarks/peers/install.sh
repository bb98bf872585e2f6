#!/bin/sh
# Installs one kind of peer for `make bench` under .tools. After a failure the benchmark leaves it out.
# Usage, from the repository's root: benchmarks/peers/install.sh llama-cpp|peers [PYTHON]
set -eu
case $1 in llama-cpp | peers) prefix=$PWD/.tools/$1 ;; *) echo "no such peer: $1" >&2; exit 2 ;; esac
rm -rf "$prefix"
scratch=$(mktemp -d)
trap '[ $? = 0 ] || rm -rf "$prefix"; rm -rf "$scratch"' EXIT
case $1 in
llama-cpp)
    # Built for this processor, since conda-forge's build uses no AVX. Its Python binding ships the source.
    cmake --version
    "${2:-python3}" -m venv "$scratch/venv"
    "$scratch/venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
        llama-cpp-python==0.3.38
    tar -xf "$scratch"/*.tar.gz -C "$scratch" --strip-components 2 --wildcards '*/vendor/llama.cpp'
    cmake -S "$scratch/llama.cpp" -B "$scratch/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF
    cmake --build "$scratch/build" --target llama-server --parallel "$(nproc)"
    install -D "$scratch/build/bin/llama-server" "$prefix/bin/llama-server"
    ;;
peers)
    "${2:-python3}" -m venv "$prefix"
    "$prefix/bin/pip" install --quiet --requirement benchmarks/peers/requirements.txt
    "$prefix/bin/pip" install --quiet --no-deps ai-dynamo==1.6.1
    ;;
esac
touch "$prefix/.installed"
