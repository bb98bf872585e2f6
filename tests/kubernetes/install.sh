#!/bin/sh
# Installs Helm, Kubernetes' control plane, etcd and Prometheus from conda-forge. For tests only.
# Usage, from the repository's root: tests/kubernetes/install.sh
set -eu
prefix=$PWD/.tools/kubernetes
[ -d "$prefix/conda-meta" ] && verb=install || verb=create
micromamba "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    kubernetes-helm=4 kubernetes-server=1.34 etcd prometheus
