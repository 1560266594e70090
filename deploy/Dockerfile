# The image has the tarball's files. In the project's top folder:
#   scripts/package --format tar && docker build -f deploy/Dockerfile -t accel-exporter:0.4.0 .
FROM scratch AS tarball
ARG TARGETARCH
ADD dist/accel-exporter-0.4.0.linux-${TARGETARCH:-amd64}.tar.gz /

FROM debian:12-slim
# The id databases that give cards readable names, and the authorities for `collect` and `report` over TLS.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libdrm-common pci.ids \
    && rm -rf /var/lib/apt/lists/*
COPY --from=tarball /accel-exporter-0.4.0.linux-*/ /opt/accel-exporter/
RUN install --directory --owner 65534 --group 65534 --mode 700 /var/lib/accel-exporter
ENV PATH=/opt/accel-exporter/bin:/opt/accel-exporter/python/bin:$PATH STATE_DIRECTORY=/var/lib/accel-exporter
VOLUME /var/lib/accel-exporter
USER 65534:65534
EXPOSE 9455
ENTRYPOINT ["/opt/accel-exporter/bin/accel-exporter"]
