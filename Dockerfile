# An image for a Prefect worker or a Kubernetes job. docs/operating.md says how to use it.
FROM python:3.11-slim
# Triton compiles a little C when it first launches a kernel.
RUN apt-get update && apt-get install -y --no-install-recommends git bubblewrap gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /opt/branchwise
# vLLM pins its own torch and transformers, so constraints.txt does not apply.
RUN pip install --no-cache-dir "/opt/branchwise[all,vllm]"

# The workspace's git repository, with its DVC remote in .dvc/config.
ARG WORKSPACE_URL
RUN git clone "${WORKSPACE_URL}" /workspace
WORKDIR /workspace
ENV BRANCHWISE_WORKSPACE=/workspace PYTHONPATH=/workspace DO_NOT_TRACK=1
CMD ["branchwise", "flows", "--worker", "gpu"]
