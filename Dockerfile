# docker build --target cpu  -t baton:0.1.0 .
# docker build --target cuda -t baton:0.1.0-cuda .
#
# Both have the same binary. The second adds the libraries that it loads when there is a GPU.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package baton && cp target/release/baton /baton

# NVIDIA's wheels hold just these libraries, without the rest of the toolkit. The versions are CUDA
# 13.0's, on which the GPU checks are run.
FROM python:3.11-slim-bookworm AS cuda-libraries
RUN pip install --no-cache-dir --no-deps --target /wheels \
        nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9 \
    && mkdir /libraries \
    && cp /wheels/nvidia/cu13/lib/libnvrtc.so.13 /wheels/nvidia/cu13/lib/libnvrtc-builtins.so.13.0 \
        /wheels/nvidia/cu13/lib/libcublasLt.so.13 /wheels/nvidia/nccl/lib/libnccl.so.2 /libraries

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --create-home --home-dir /cache baton
# Models and compiled kernels are kept under /cache.
ENV BATON_HOST=0.0.0.0 XDG_CACHE_HOME=/cache
USER 65532:65532
EXPOSE 8000 8001
ENTRYPOINT ["baton"]

FROM base AS cuda
COPY --from=cuda-libraries /libraries /opt/cuda/lib
# Some device plugins mount the driver at the second.
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build /baton /usr/local/bin/baton

FROM base AS cpu
COPY --from=build /baton /usr/local/bin/baton
