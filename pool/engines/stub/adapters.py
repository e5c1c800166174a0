"""The routes by which vLLM loads and unloads LoRA adapters while it runs."""

from pathlib import Path

from aiohttp import web

from pool.engines.stub import requests
from pool.engines.stub.requests import EngineError
from pool.errors import PoolError
from pool.sizing.adapter_files import CONFIG, rank_of
from pool.sizing.model_files import read_json


class _Order(requests.Request):
    lora_name: str = ""
    lora_path: str = ""
    load_inplace: bool = False


class Adapters:
    def __init__(self, base: str, max_rank: int) -> None:
        self.paths: dict[str, str] = {}  # by name
        self._base = base
        self._max_rank = max_rank

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/load_lora_adapter", self.load), web.post("/v1/unload_lora_adapter", self.unload)]

    async def load(self, http: web.Request) -> web.Response:
        order = requests.parse(await http.read(), _Order)
        name, path = order.lora_name, order.lora_path
        if not (name and path):
            raise EngineError("Give both `lora_name` and `lora_path`.")
        if name == self._base or (name in self.paths and not order.load_inplace):
            raise EngineError(f"The name `{name}` is in use.")
        if Path(path).is_absolute():  # any other path is a bare name, for which the stub needs no files
            self._check(Path(path, CONFIG))
        self.paths[name] = path
        return web.Response(text=f"Success: `{name}` is loaded.")

    async def unload(self, http: web.Request) -> web.Response:
        name = requests.parse(await http.read(), _Order).lora_name
        if self.paths.pop(name, None) is None:
            raise EngineError(f"No adapter is called `{name}`.", status=404 if name else 400)
        return web.Response(text=f"Success: `{name}` is unloaded.")

    def _check(self, config: Path) -> None:
        if not config.is_file():
            raise EngineError(f"There is no adapter at {config.parent}.", status=404)
        try:
            rank = rank_of(read_json(config))
        except PoolError as error:
            raise EngineError(str(error), status=500) from None
        if rank > self._max_rank:
            raise EngineError(f"The adapter's rank of {rank} is over max_lora_rank, {self._max_rank}.", status=500)
