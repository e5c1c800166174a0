"""This version opens what the release stored, and offers everything that the release offered."""

import json

import openai
import pytest

from pool.config.schema import Config
from tests.release import interface
from tests.release.interface import HELLO, RELEASE, SECRETS
from tests.running import Pool


def test_the_releases_state_folder_opens_whole_and_its_interface_is_still_offered(tmp_path):
    interface.copy_state(pool := Pool(tmp_path))
    assert json.loads(pool.do("usage", "--json")) == json.loads((RELEASE / "usage.json").read_text())
    with pool.up("--stub", "3"):
        assert pool.gpus("model", "state") == [
            ("chat", "ready"),
            ("other", "ready"),
            (None, "free"),
            (None, "quarantined"),
        ]
        pool.key = SECRETS["gone"]
        with pytest.raises(openai.AuthenticationError):
            pool.client().chat.completions.create(model="chat", messages=HELLO)
        offered = {*interface.of_running_pool(pool), *interface.commands(), *interface.settings(Config)}
    assert [line for line in (RELEASE / "interface.txt").read_text().splitlines() if line not in offered] == []
