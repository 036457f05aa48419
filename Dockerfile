# Both must be Debian or Ubuntu, and the runtime's glibc no older than the build's.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# Everything but the program and libtorch. The tests stop here, and mount the host's.
FROM ${RUNTIME_IMAGE} AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl ffmpeg \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home omnistage \
    && install -d -o omnistage -g omnistage /models /run/omnistage
USER 10001:10001
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A worker keeps its --ready-file fresh. A gateway is not asked for /ready: a swarm hides it from its workers until it
# is healthy. The start period allows for a large model's first download.
HEALTHCHECK --interval=5s --timeout=10s --start-period=2h \
    CMD find /tmp/ready -newermt '10 seconds ago' | grep -q . || curl -fsS --noproxy '*' http://127.0.0.1:8000/health
ENTRYPOINT ["omnistage"]
CMD ["serve", "--host=0.0.0.0"]

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ make python3-pip
RUN python3 -m pip install --no-cache-dir --no-compile --target /opt/torch torch==2.11.0 'nvidia-cuda-crt==13.0.*'
WORKDIR /src
COPY . .
RUN LIBTORCH=/opt/torch/torch cargo build --release --locked

FROM runtime
# The program looks for libtorch where it was at build time. The wheel brings CUDA, so a host needs only the driver.
COPY --from=build /opt/torch/nvidia /opt/torch/nvidia
COPY --from=build /opt/torch/torch/lib /opt/torch/torch/lib
COPY --from=build /src/target/release/omnistage /usr/local/bin/omnistage
