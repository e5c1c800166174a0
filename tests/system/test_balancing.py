"""The pool's own moves, on the stub."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.running import Pool, eventually, steady_load
from tests.sysfs import write

HELLO = [{"role": "user", "content": "Hello"}]
ON_DEMAND = "[pool]\nidle_s = 8\n[models.steady]\n[models.x]\nmin_gpus = 0\n[models.y]\nmin_gpus = 0\n"
HUGE = "[models.huge-480b]\nmin_gpus = 0\n"
SOON = """
import pool.scheduling.rebalance
pool.scheduling.rebalance.Cooldown.LEAST_S = 6
pool.scheduling.rebalance.Cooldown.CONFIRM_S = 1
"""


def impatient(folder, catalog):
    write(folder / "site/sitecustomize.py", SOON)
    return Pool(folder, catalog, PYTHONPATH=str(folder / "site"))


def test_two_cards_serve_three_models_in_turn_and_an_idle_one_gives_its_card_back(tmp_path):
    def answers(model):
        with contextlib.suppress(openai.InternalServerError):
            return client.chat.completions.create(model=model, messages=HELLO, max_tokens=1).model == model

    with impatient(tmp_path, ON_DEMAND + HUGE).up("--stub", "2") as pool, steady_load(pool, "steady"):
        client = pool.client()
        assert [each.id for each in client.models.list()] == ["steady", "x", "y", "huge-480b"]
        assert not answers("huge-480b")
        eventually(lambda: "does not fit" in pool.model("huge-480b")["detail"])
        assert (pool.model("huge-480b")["recent"]["verdict"], len(client.models.list().data)) == ("down", 3)
        assert pool.model("y")["recent"]["verdict"] == "waiting"
        with pytest.raises(openai.InternalServerError, match="starts loading when it is called"):
            client.chat.completions.create(model="y", messages=HELLO)
        for model in ("y", "x"):
            eventually(lambda model=model: answers(model))
            assert sorted(pool.cards("model")) == ["steady", model]
        eventually(lambda: pool.cards("model", "state") == [("steady", "ready")] * 2)


def test_a_card_is_advised_and_then_moved_to_the_model_that_refuses_with_no_request_failed(tmp_path):
    catalog = "[models.calm-32b-fp8]\nprice.output = 1\n[models.hot-70b-fp8]\nprice.output = 1\n"
    done = threading.Event()

    def flood(user):
        while not done.is_set():
            messages = [{"role": "user", "content": f"{user} " + "word " * 3000}]
            user += 100
            with contextlib.suppress(openai.RateLimitError):
                client.chat.completions.create(model="hot-70b-fp8", messages=messages, max_tokens=10)

    with impatient(tmp_path, catalog).up("--stub", "3") as pool, ThreadPoolExecutor(12) as threads:
        client = pool.client()
        assert "No move would pay" in pool.do("advise")
        users = [threads.submit(flood, user) for user in range(12)]
        try:
            with steady_load(pool, "calm-32b-fp8"):
                advice = eventually(lambda: (found := json.loads(pool.do("advise", "--json")))["move"] and found)
                assert (advice["move"]["from_model"], advice["next_card"]["model"]) == ("calm-32b-fp8", "hot-70b-fp8")
                assert pool.model("hot-70b-fp8")["ready_replicas"] == 1 and advice["next_card"]["usd_per_day"] > 0
                write(tmp_path / "models.toml", f"pool.rebalance = true\n{catalog}")
                pool.do("apply")
                eventually(lambda: pool.model("hot-70b-fp8")["ready_replicas"] == 2)
        finally:
            done.set()
        assert [each.result() for each in users] == [None] * 12
