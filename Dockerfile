# docker build --tag onnxmpq .
# docker run --rm --read-only --network none --tmpfs /tmp --user "$(id -u):$(id -g)" --volume "$PWD:/work" onnxmpq demo

FROM debian:bookworm-slim AS base
RUN apt-get update && apt-get install --yes --no-install-recommends python3 && rm -rf /var/lib/apt/lists/*

FROM base AS build
ARG EXTRAS=text
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv ca-certificates
COPY . /src
RUN python3 -m venv /opt/onnxmpq \
 && /opt/onnxmpq/bin/pip install --no-cache-dir --constraint /src/requirements.lock "/src[${EXTRAS}]" \
 && /opt/onnxmpq/bin/pip uninstall --yes pip setuptools

FROM base
COPY --from=build /opt/onnxmpq /opt/onnxmpq
# All that a run writes, beside its results, goes under /tmp.
ENV PATH=/opt/onnxmpq/bin:$PATH HOME=/tmp LANG=C.UTF-8
RUN install --directory --owner 65532 --group 65532 /work
USER 65532:65532
WORKDIR /work
ENTRYPOINT ["onnxmpq"]
CMD ["--help"]
