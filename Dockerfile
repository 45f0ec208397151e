# An image for a Prefect worker or a Kubernetes job. docs/operating.md says how to use it.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
COPY . /opt/branchwise
RUN pip install --no-cache-dir --constraint /opt/branchwise/constraints.txt "/opt/branchwise[all]"

# The workspace's git repository, with its DVC remote in .dvc/config.
ARG WORKSPACE_URL
RUN git clone "${WORKSPACE_URL}" /workspace && branchwise init /workspace
WORKDIR /workspace
ENV BRANCHWISE_WORKSPACE=/workspace PYTHONPATH=/workspace DO_NOT_TRACK=1
CMD ["branchwise", "flows", "--worker", "gpu"]
