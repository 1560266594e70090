# Build from the project's top folder: docker build -f deploy/Dockerfile -t accel-exporter:0.3.0 .
FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml requirements.lock requirements-dev.lock README.md LICENSE ./
COPY exporter exporter
RUN python -m venv --without-pip /opt/accel-exporter
RUN python -m pip --python /opt/accel-exporter/bin/python install --no-cache-dir \
    --requirement requirements.lock --constraint requirements-dev.lock '.[top]'

FROM python:3.12-slim
# The id databases that give cards readable names.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends pci.ids libdrm-common \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/accel-exporter /opt/accel-exporter
RUN install --directory --owner 65534 --group 65534 --mode 700 /var/lib/accel-exporter
ENV PATH=/opt/accel-exporter/bin:$PATH STATE_DIRECTORY=/var/lib/accel-exporter
VOLUME /var/lib/accel-exporter
USER 65534:65534
EXPOSE 9455
ENTRYPOINT ["/opt/accel-exporter/bin/accel-exporter"]
