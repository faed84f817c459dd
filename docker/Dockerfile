# From the project's root: docker build -f docker/Dockerfile [--build-arg FLAVOR=cuda|cpu] -t hipserve:rocm .
ARG FLAVOR=rocm
ARG ROCM_BASE=rocm/dev-ubuntu-24.04:10.0.0-full
ARG PYTHON_BASE=python:3.15.1-slim-bookworm

FROM ${PYTHON_BASE} AS python

# Ubuntu's own Python is too old. Debian 12's build runs there, as it needs no newer C library.
FROM ${ROCM_BASE} AS base-rocm
ENV ROCM_PATH=/opt/rocm
COPY --from=python /usr/local /usr/local
# A distribution keeps only its latest build of a package, so a pinned one would vanish.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libffi8 libsqlite3-0 \
    && rm -rf /var/lib/apt/lists/* \
    && ldconfig

# NVIDIA's container toolkit mounts the driver, and the compilers come in wheels.
FROM python AS base-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# With `auto` it would refuse to start on a node that has a GPU.
FROM python AS base-cpu
ENV HIPSERVE_DEVICE=cpu

# hadolint ignore=DL3006
FROM base-${FLAVOR} AS base

FROM base AS build
ARG FLAVOR
ENV PATH=/opt/hipserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all: PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY docker/constraints.txt pyproject.toml README.md LICENSE ./
COPY service service
COPY kernels kernels
# hadolint ignore=DL3013
RUN python3 -m venv /opt/hipserve \
    && if [ "$FLAVOR" = cpu ]; then pip install .; else pip install ".[$FLAVOR]"; fi

FROM base
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /tmp hipserve \
    && install --directory --owner hipserve --group hipserve --mode 0700 /var/cache/hipserve
COPY --from=build /opt/hipserve /opt/hipserve
# The cache is a folder inside the volume: orchestrators let others write to a volume's root, which the service refuses.
ENV PATH=/opt/hipserve/bin:$PATH \
    HIPSERVE_HOST=0.0.0.0 \
    HIPSERVE_PORT=8000 \
    HIPSERVE_CACHE_DIR=/var/cache/hipserve/plans
USER 10001:10001
VOLUME /var/cache/hipserve
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['HIPSERVE_PORT'])); c.request('GET', '/v2/health/ready'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["hipserve"]
CMD ["serve"]
