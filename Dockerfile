ARG UID=1000

FROM debian:bookworm-slim AS proxy
ARG UID
RUN apt-get update && apt-get install -y --no-install-recommends curl nginx-light && rm -rf /var/lib/apt/lists/*
USER ${UID}

# The server, a site and the tools. All is installed here, and nothing at run time.
FROM python:3.11-slim-bookworm AS node
ARG UID
RUN apt-get update && apt-get install -y --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY fedpeel fedpeel
COPY deploy/demo_sites.py deploy/
RUN python -m pip install --no-cache-dir ".[medical,onnx]"
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid ${UID} --non-unique --home-dir /state fedpeel && install -d -o ${UID} /state /work
ENV FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
ENV HOME=/state FLWR_HOME=/state/flower FEDPEEL_CACHE=/state/cache
USER ${UID}
WORKDIR /work
