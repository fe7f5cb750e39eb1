# From the top of the repository: docker build -f deploy/Dockerfile -t tensorops:0.1.0 .
# For a GPU, add --build-arg EXTRAS=cuda,formats,postgres,s3,dask,otel and tag it tensorops-gpu:0.1.0.
# Run that with --gpus all. The host's container toolkit brings the driver, and the rest of CUDA comes in wheels.
# It runs with a read-only root, and writes only to /data and /tmp.
FROM python:3.11-slim AS build
ARG EXTRAS
COPY . /source
RUN /source/deploy/install.sh /opt/tensorops "$EXTRAS"

FROM python:3.11-slim
RUN useradd --uid 10001 --no-create-home tensorops && install -d -o tensorops /data
COPY --from=build /opt/tensorops /opt/tensorops
ENV PATH=/opt/tensorops/bin:$PATH \
    TENSOROPS_HOST=0.0.0.0 \
    TENSOROPS_DATA_DIR=/data \
    TENSOROPS_CACHE_DIR=/opt/tensorops/kernels \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_PATH=/tmp/cuda \
    CUPY_CACHE_DIR=/tmp/cupy
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz?exclude=jobs')"]
ENTRYPOINT ["tensorops"]
CMD ["serve"]
