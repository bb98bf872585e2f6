# One image for each engine. The tags are those that helm/baton expects:
#   docker build --target torch --tag YOUR_REPOSITORY:0.2.0-torch .
#   docker build --target vllm --tag YOUR_REPOSITORY:0.2.0-vllm .
#   docker build --target sglang --tag YOUR_REPOSITORY:0.2.0-sglang .
# Or on top of your own vLLM or SGLang image, whose torch and engine stay as they are:
#   docker build --target own-engine --build-arg ENGINE_IMAGE=YOUR_IMAGE --tag YOUR_REPOSITORY:0.2.0-ENGINE .
# CUDA's libraries come with torch's wheels, and the driver from the node.
ARG BASE=python:3.11-slim-bookworm
ARG CUDA=nvidia/cuda:13.0.1-devel-ubuntu22.04
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.35.0

FROM ${CUDA} AS cuda

FROM ${BASE} AS base
# g++ builds the CPU kernels at install, and Triton's launchers as they first run.
# UCX loads the verbs providers for RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers librdmacm1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 baton && install --directory --owner baton /models
ENV PATH=/opt/baton/bin:$PATH \
    HF_HOME=/models/huggingface \
    VLLM_CACHE_ROOT=/models/kernels \
    SGLANG_CACHE_DIR=/models/kernels/sglang \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM base AS source
COPY . /source
WORKDIR /source
RUN python3 -m venv /opt/baton

FROM source AS install-torch
RUN pip install --no-cache-dir --constraint constraints.txt .

# Each engine pins its own torch and more, so constraints.txt cannot apply.
FROM source AS install-vllm
RUN pip install --no-cache-dir '.[vllm]' vllm==0.35.0

FROM source AS install-sglang
RUN pip install --no-cache-dir '.[sglang]' sglang==1.0.1

FROM base AS runtime
# A number, so that Kubernetes can tell that it is not root.
USER 1000
WORKDIR /home/baton
EXPOSE 8000
# This refuses to start without BATON_API_KEYS. KubeRay replaces it with `ray start`.
CMD ["baton", "serve", "--host", "0.0.0.0"]

FROM runtime AS runtime-with-nvcc
# V4's kernels, from FlashInfer and DeepGEMM, are compiled with nvcc as they first run.
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/

FROM runtime-with-nvcc AS vllm
COPY --from=install-vllm /opt/baton /opt/baton

FROM runtime-with-nvcc AS sglang
COPY --from=install-sglang /opt/baton /opt/baton

FROM ${ENGINE_IMAGE} AS own-engine
USER 0
COPY . /source
RUN python3 -P /source/workers/engines/add_to_image.py /source /opt/baton \
    && rm -r /source \
    && (getent passwd 1000 || useradd --uid 1000 baton) \
    && install --directory --owner 1000 /home/baton /models
ENV PATH=/opt/baton/bin:$PATH \
    HOME=/home/baton \
    HF_HOME=/models/huggingface \
    VLLM_CACHE_ROOT=/models/kernels \
    SGLANG_CACHE_DIR=/models/kernels/sglang
USER 1000
WORKDIR /home/baton
# This fails if the image keeps its Python or its engine where only root can read.
RUN python3 -c "import importlib.util, torch; assert any(map(importlib.util.find_spec, ['vllm', 'sglang']))" \
    && baton --version
EXPOSE 8000
ENTRYPOINT []
CMD ["baton", "serve", "--host", "0.0.0.0"]

FROM runtime AS torch
COPY --from=install-torch /opt/baton /opt/baton
