import pytest

from pool.config import models_file
from pool.config.diff import differences
from pool.errors import UsageError

LOGIN = '[bmc]\nuser = "reader"\npassword_env = "BMC_PASSWORD"\n'
WHOLE = LOGIN + 'url = "https://bmc.test"\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "models.toml").write_text(f"{content}\n[models.a]")
        return models_file.load(tmp_path / "models.toml")

    return load


@pytest.mark.parametrize(
    ("keys", "url"),
    [
        ('url = "https://BMC.test:8443/redfish/v1/"', "https://bmc.test:8443"),
        ('url = "http://[::1]:8000"', "http://[::1]:8000"),
        ('url = "http://bmc.test"\nverify_tls = false', "http://bmc.test"),
    ],
)
def test_an_address_is_read_as_people_paste_it(load, keys, url):
    assert load(LOGIN + keys).bmc.url == url


@pytest.mark.parametrize(
    ("content", "part"),
    [
        (LOGIN + 'url = "bmc.test"', 'bmc.url = "bmc.test": use an address such as'),
        (LOGIN + 'url = "http://127.0.0.1.test"', "use https, or set verify_tls = false"),
        (LOGIN + 'url = "https://root:hunter2@bmc.test"', "leave credentials out"),
        (LOGIN + 'password = "hunter2"', "bmc.url is missing"),
        (WHOLE + 'password = "hunter2"', "Did you mean password_env?"),
        (WHOLE + "password = hunter2", "line 5"),
        (WHOLE.replace("[bmc]", "[[bmc]]") + 'password = "hunter2"', "use a table"),
        (WHOLE.replace("BMC_PASSWORD", "hunter2!"), "the name of an environment variable"),
        (WHOLE + 'verify_tls = "no"', 'bmc.verify_tls = "no": use true or false'),
        (WHOLE + 'verify_tls = false\nca_file = "ca.pem"', "ca_file has no effect"),
    ],
)
def test_a_mistake_is_explained_without_the_password(load, content, part):
    with pytest.raises(UsageError) as raised:
        load(content)
    assert part in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_apply_shows_the_table_coming_changing_and_going(load):
    without, verified, unverified = load(""), load(WHOLE), load(WHOLE + "verify_tls = false")
    assert list(differences(without, verified)) == ["+ bmc https://bmc.test"]
    assert list(differences(verified, unverified)) == ["~ bmc: verify_tls true -> false"]
    assert list(differences(verified, without)) == ["- bmc https://bmc.test"]
    assert list(differences(verified, verified)) == []
