ARG UID=1000

FROM debian:bookworm-slim AS proxy
ARG UID
RUN apt-get update && apt-get install -y --no-install-recommends curl nginx-light && rm -rf /var/lib/apt/lists/*
USER ${UID}

# A separate stage, so that the layers below are rebuilt only when the dependencies change.
FROM python:3.11-slim-bookworm AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; p = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
x = p['optional-dependencies']; print(*p['dependencies'], *x['lora'], *x['medical'], *x['onnx'], sep='\n')" > /requirements.txt

# The server, a site and the tools. Everything is installed here, and nothing at run time.
FROM python:3.11-slim-bookworm AS node
RUN apt-get update && apt-get install -y --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings 4 GB of CUDA. deploy/gpu.yml asks for that one.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch torchvision
COPY --from=requirements /requirements.txt /source/
RUN python -m pip install --no-cache-dir --requirement /source/requirements.txt
ARG UID
# A new named volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid ${UID} --non-unique --home-dir /state fedpeel && install -d -m 700 -o ${UID} /state /work
COPY pyproject.toml README.md LICENSE /source/
COPY fedpeel /source/fedpeel
COPY deploy/demo_sites.py /source/deploy/
RUN python -m pip install --no-cache-dir --no-deps /source
ENV FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
# Without this, torch compiles some GPU kernels at run time, and the image has no C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
ENV HOME=/state FLWR_HOME=/state/flower FEDPEEL_CACHE=/state/cache
USER ${UID}
WORKDIR /work
