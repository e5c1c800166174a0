#!/bin/sh
# The same settings can stand in ~/.codex/config.toml.
exec codex exec --skip-git-repo-check --model chat -c model_provider=pool -c model_providers.pool.name=gpu-pool \
    -c model_providers.pool.base_url="$POOL_URL/v1" -c model_providers.pool.env_key=POOL_KEY \
    "Say hello" </dev/null
