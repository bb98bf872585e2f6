#!/bin/sh
# Installs one kind of peer for `make bench` under .tools. After a failure the benchmark leaves it out.
# Usage, from the repository's root: benchmarks/peers/install.sh llama-cpp|peers [PYTHON]
set -eu
case $1 in llama-cpp | peers) prefix=$PWD/.tools/$1 ;; *) echo "no such peer: $1" >&2; exit 2 ;; esac
rm -rf "$prefix"
trap '[ $? = 0 ] || rm -rf "$prefix"' EXIT
case $1 in
llama-cpp)
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        'llama.cpp=9222=cpu*'
    ;;
peers)
    "${2:-python3}" -m venv "$prefix"
    "$prefix/bin/pip" install --quiet --requirement benchmarks/peers/requirements.txt
    "$prefix/bin/pip" install --quiet --no-deps ai-dynamo==1.6.1
    ;;
esac
touch "$prefix/.installed"
