# The pool on a ROCm host. docs/deploying.md lists the variables, which can go in a .env beside this file.
name: gpu-pool

services:
  pool:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        VLLM_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai-rocm:latest}
    init: true  # reaps the orphaned processes of a killed engine
    restart: unless-stopped
    stop_grace_period: 60s  # drain_s plus time for the engines to exit
    ports:
      - 127.0.0.1:8000:8000  # keep on loopback until `pool keys create`: a pool without keys is open to all
    environment:
      POOL_HOST: 0.0.0.0  # a published port cannot reach the container's own loopback
      POOL_ALLOW_ANONYMOUS: "true"
      HF_TOKEN:
      AITER_JIT_DIR:  # docs/loading.md says when to set it
    devices:
      - /dev/kfd
    # `devices` would copy /dev/dri only at startup. This rule and the mount below also admit a GPU added later.
    device_cgroup_rules:
      - c 226:* rw
    # `render` is left out: root does not need it, and Docker refuses a group name that the image lacks.
    group_add:
      - video
    # The usual settings for ROCm images.
    cap_add:
      - SYS_PTRACE
    security_opt:
      - seccomp=unconfined
    shm_size: 32gb  # the limit for all engines together; unused space takes no memory
    ulimits:
      nofile: 65536
      memlock: -1
    volumes:
      - /dev/dri:/dev/dri
      # Mount the folder, because a mounted file keeps its old contents when an editor replaces it.
      - ${CATALOG_DIR:-/etc/gpu-pool}:/etc/gpu-pool:ro
      - ${WEIGHTS_DIR:-weights}:/root/.cache/huggingface
      - compiled:/root/.cache
      - state:/var/lib/gpu-pool

volumes:
  weights:
  compiled:
  state:
