# docker build --target cpu  -t baton:0.1.0 .
# docker build --target cuda -t baton:0.1.0-cuda .
#
# Both have the same binary. The second adds the libraries that it loads when there is a GPU.
# With `--build-context binary=FOLDER`, they take FOLDER/baton and nothing is compiled.

# BASE_IMAGE needs apt, and a glibc that is no older than RUST_IMAGE's.
ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM $RUST_IMAGE AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package baton && strip -o /baton target/release/baton

FROM scratch AS binary
COPY --from=build /baton /baton

FROM $BASE_IMAGE AS cuda-libraries
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-pip
COPY packaging/cuda-requirements.txt packaging/fetch-cuda-libraries.sh /packaging/
RUN /packaging/fetch-cuda-libraries.sh /opt/cuda

FROM $BASE_IMAGE AS base
# NCCL and NVRTC need libstdc++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --create-home --home-dir /cache baton
COPY LICENSE /usr/share/doc/baton/
# Models, compiled kernels and the sessions of `baton serve` are kept under /cache.
ENV BATON_HOST=0.0.0.0 XDG_CACHE_HOME=/cache
USER 65532:65532
EXPOSE 8000 8001
ENTRYPOINT ["baton"]

FROM base AS cuda
COPY --from=cuda-libraries /opt/cuda /opt/cuda
# Some device plugins mount the driver at the second.
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=binary --chmod=755 /baton /usr/local/bin/baton

FROM base AS cpu
COPY --from=binary --chmod=755 /baton /usr/local/bin/baton
