# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu  -t dfgpu:cpu  .
#   docker build -f docker/Dockerfile --target cuda -t dfgpu:cuda .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
COPY pyproject.toml README.md LICENSE /src/
COPY dfgpu /src/dfgpu
RUN pip install "/src[dask,dimod,plot]"
RUN useradd --uid 1000 dfgpu && install -d -o dfgpu /data
# Kernel and font caches need a writable home, under any --user.
ENV HOME=/tmp
WORKDIR /data
# `docker stop` then acts as Ctrl-C does.
STOPSIGNAL SIGINT
ENTRYPOINT ["dfgpu"]
CMD ["--help"]

# The extra brings CUDA's libraries, so the host needs only a driver. With no GPU passed, dfgpu
# runs on the CPU and says why.
FROM base AS cuda
ARG CUDA=cuda12
RUN pip install "/src[${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000
