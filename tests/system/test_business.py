"""Keys, prices and the ledger in a running pool, over an engine at a URL."""

import json

import openai
import pytest

from tests.running import Pool, stub_engine

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def catalog(tmp_path):
    with stub_engine(tmp_path) as (url, _):
        yield f'[pool]\nrouter_workers = 2\n[models.m]\nurls = ["{url}"]\n'


def ask(client):
    return client.chat.completions.create(model="m", messages=HELLO, max_tokens=2)


def costs(client, *answers):
    found = client.post("/billing", body={"requestIds": [each._request_id for each in answers]}, cast_to=object)
    return [each["costNanoUsd"] for each in found["requests"]]


def test_keys_and_prices_change_live_and_a_budget_outlasts_a_restart(tmp_path, catalog):
    pool = Pool(tmp_path, catalog + "price.output = 1")
    with pool.up():
        anyone = pool.client()
        open_answer = ask(anyone)
        pool.key = pool.create_key("acme", "--budget", "0.00001")
        with pytest.raises(openai.AuthenticationError):
            ask(anyone)
        cheap = ask(acme := pool.client())
        (tmp_path / "models.toml").write_text(catalog + "price.output = 4")
        pool.do("apply")
        assert costs(acme, open_answer, cheap, ask(acme)) == [2000, 8000]
        other = acme.with_options(api_key=pool.create_key("other"))
        assert costs(other, cheap, ask(other)) == [8000]
        pool.do("keys", "revoke", "other")
        with pytest.raises(openai.AuthenticationError):
            ask(other)

    with pool.up("--host", "0.0.0.0"), pytest.raises(openai.RateLimitError, match="budget"):
        ask(pool.client())
    rows = json.loads(pool.do("usage", "--by", "key", "--json"))["rows"]
    figures = [(row["key"], row["requests"], row["refused"], row["cost_usd"]) for row in rows]
    assert figures == [(None, 1, 0, 2e-6), ("acme", 2, 1, 1e-5), ("other", 1, 0, 8e-6)]
