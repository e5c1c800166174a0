# gpu-pool on top of a vLLM image. From the top of the checkout: docker build -f deploy/Dockerfile .
# The image needs `vllm` on PATH, curl, and Python 3.11 or later with its venv module.
ARG VLLM_IMAGE=vllm/vllm-openai-rocm:latest
FROM ${VLLM_IMAGE}

COPY pyproject.toml constraints.txt README.md models.toml /usr/src/gpu-pool/
COPY pool /usr/src/gpu-pool/pool
COPY router /usr/src/gpu-pool/router
# Only `pool` goes on PATH, so python3 and vllm remain the base image's, with its own packages.
RUN python3 -m venv /opt/gpu-pool \
    && /opt/gpu-pool/bin/pip install --no-cache-dir -c /usr/src/gpu-pool/constraints.txt /usr/src/gpu-pool \
    && ln -s /opt/gpu-pool/bin/pool /usr/local/bin/pool
COPY models.toml /etc/gpu-pool/

# These are variables rather than flags, so that `docker exec` and the health check see the same settings.
ENV POOL_CONFIG=/etc/gpu-pool/models.toml \
    POOL_STATE_DIR=/var/lib/gpu-pool \
    POOL_PORT=8000
EXPOSE 8000

# Healthy once any model serves. Loading a model can take 20 minutes, hence the long start period.
HEALTHCHECK --start-period=30m --interval=30s --timeout=10s \
    CMD ["sh", "-c", "curl -fsS --noproxy '*' http://127.0.0.1:$POOL_PORT/ready || exit 1"]

ENTRYPOINT ["pool"]
CMD ["up"]
