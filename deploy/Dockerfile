# From the repository's root: docker build -f deploy/Dockerfile -t streamcell:0.1.0 .
FROM python:3.11-slim AS build
# Such as --build-arg EXTRAS=aws,avro.
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/streamcell \
    && /opt/streamcell/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim
COPY --from=build /opt/streamcell /opt/streamcell
# Kernels are compiled for the CPU that runs them, so none are baked in. Mount a volume here to keep them.
RUN install -d -m 1777 /var/cache/streamcell
ENV PATH=/opt/streamcell/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/streamcell \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9464/healthz')"]
# No shell stands between a signal and Python.
ENTRYPOINT ["streamcell"]
CMD ["run", "/etc/streamcell/pipeline.toml"]
