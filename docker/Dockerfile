# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t lockstep:cpu .
#   docker build -f docker/Dockerfile --target cuda -t lockstep:cuda .
ARG BASE=python:3.11-slim-bookworm

# The kernels are built for each instruction set and chosen at run time, so the image is portable.
FROM ${BASE} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /src
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY serve serve
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 lockstep \
    && install -d -o lockstep -g lockstep /home/lockstep/.cache
COPY constraints.txt /etc/lockstep/
ENV PIP_CONSTRAINT=/etc/lockstep/constraints.txt PIP_NO_CACHE_DIR=1 HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /home/lockstep
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# tini passes signals on, and reaps the workers of an engine that has died.
ENTRYPOINT ["tini", "--", "lockstep", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]

# PyTorch's default wheel brings CUDA's libraries and Triton, which needs a C compiler at run time.
FROM runtime AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# PyTorch pins the Triton that it was built for.
RUN sed -i /^triton==/d "$PIP_CONSTRAINT" && pip install torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM runtime AS cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 1000
