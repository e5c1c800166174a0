import asyncio
import copy
import functools
import itertools
import json
import shutil
import ssl
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import encode_basic_auth, web
from aiohttp.test_utils import RawTestServer

from pool.config.schema import BmcTable
from pool.domain.machine import Machine
from pool.node.hardware import service
from pool.node.hardware.redfish import client, poller
from pool.node.hardware.redfish.poller import Bmc
from pool.telemetry.sensors import SensorReader

REAL_TREES = Path(__file__).parents[3] / "shared/data/redfish"
V1 = "/redfish/v1"
cached_tls = functools.cache(service._tls)  # loading the system's certificates takes longer than a whole poll


def link(path):
    return {"@odata.id": V1 + path}


def small_tree():
    temperatures = [
        {"Name": "Front", "ReadingCelsius": 21, "PhysicalContext": "Intake"},
        {"Name": "CPU", "ReadingCelsius": 55},
        {"Name": "CPU", "ReadingCelsius": 0, "Status": {"State": "Absent"}},
    ]
    fans = [
        {"Name": "Stopped", "Reading": 0, "ReadingUnits": "RPM"},
        {"Name": "Rear", "Reading": 40, "ReadingUnits": "Percent"},
    ]
    return {
        "": {"Systems": link("/Systems"), "Chassis": link("/Chassis")},
        "/Systems": {"Members": [link("/Systems/Self")]},
        "/Systems/Self": {"Model": "ESC8000", "ProcessorSummary": {"Count": 2, "Model": "EPYC"}},
        "/Chassis": {"Members": [link("/Chassis/Gone"), link("/Chassis/Self")]},
        "/Chassis/Self": {"Power": link("/Power"), "Thermal": link("/Thermal")},
        "/Power": {"PowerControl": [{"PowerConsumedWatts": 900}, {"PowerConsumedWatts": 300}]},
        "/Thermal": {"Temperatures": temperatures, "Fans": fans},
    }


SMALL = Machine(
    model="ESC8000",
    processors=["EPYC", "EPYC"],
    power_w=900,
    inlet_c=21,
    temperatures={"Front": 21, "CPU": 55, "CPU (2)": None},
    fans_rpm={"Stopped": 0, "Rear": None},
)


def real_tree(name, root):
    if not (REAL_TREES / name).exists():
        pytest.skip("the captured trees are not part of the project")
    with tarfile.open(REAL_TREES / name) as archive:
        files = [it for it in archive if it.isfile() and it.name.endswith("/index.json")]
        return {
            it.name.partition(root)[2].removesuffix("/index.json"): json.load(archive.extractfile(it)) for it in files
        }


class MockBmc(RawTestServer):
    """A fake BMC. Its tree maps each path to a JSON document, raw bytes, or a request handler."""

    def __init__(self, tree):
        super().__init__(self.answer)
        self.tree, self.asked = tree, []

    async def answer(self, request):
        path = request.path_qs.removeprefix(V1).rstrip("/")
        self.asked.append(path)
        if (request.method, request.headers.get("Authorization")) != ("GET", encode_basic_auth("reader", "hunter2")):
            return web.Response(status=401)
        if path not in self.tree:
            return web.Response(status=404)
        if callable(found := self.tree[path]):
            return await found(request)
        return web.Response(body=found if isinstance(found, bytes) else json.dumps(found).encode())

    @property
    def url(self):
        return str(self.make_url(""))

    def reader(self, **keys):
        return Bmc(BmcTable(url=self.url, user="reader", password_env="BMC_PASSWORD", **keys))

    async def read(self, **keys):
        bmc = self.reader(**keys)
        await bmc.poll()
        return bmc


@pytest.fixture
async def serve(monkeypatch):
    monkeypatch.setenv("BMC_PASSWORD", "hunter2")
    monkeypatch.setattr(service, "_tls", cached_tls)
    servers = []

    async def serve(tree, **keywords):
        servers.append(MockBmc(tree))
        await servers[-1].start_server(**keywords)
        return servers[-1]

    yield serve
    for server in servers:
        await server.close()


def status(code, **headers):
    async def answer(request):
        return web.Response(status=code, headers=headers)

    return answer


async def test_a_real_ami_bmc(serve):
    server = await serve(tree := real_tree("ami-dgx-h100.tar.gz", "/redfish/v1"))
    bmc = await server.read()
    it, thermal = bmc.machine, tree["/Chassis/DGX/Thermal"]
    assert (it.manufacturer, it.model, it.serial) == ("NVIDIA", "DGXH100", "1662923610124")
    assert (it.bios, it.bmc_firmware, it.processors, it.memory_gib) == ("1.1.3", "23.11.20", ["unknown"] * 2, 2048)
    assert (it.power_w, it.inlet_c, bmc.problem) == (1950, 22, "")
    assert it.temperatures == {each["Name"]: each.get("ReadingCelsius") for each in thermal["Temperatures"]}
    assert (len(it.temperatures), list(it.temperatures.values()).count(None)) == (120, 13)
    assert (len(it.fans_rpm), it.fans_rpm["SPD_FAN_SYS10_F"]) == (36, 4408)

    server.asked.clear()
    await bmc.poll()
    assert server.asked == [f"/Chassis/DGX{part}" for part in ("", "/Thermal", "/Power", "/Sensors/PWR_SYSTEM")]

    for source, psu_fan_rpm in [("Thermal", 4840), ("ThermalSubsystem", 4730)]:  # captured moments apart
        del tree["/Chassis/DGX"][source]
        it = (await server.read()).machine
        assert (it.power_w, it.inlet_c, len(it.temperatures), len(it.fans_rpm)) == (1950, 22, 120, 36)
        assert it.fans_rpm["SPD_FAN_PSU0_R"] == psu_fan_rpm


async def test_dmtfs_example_by_either_schema(serve):
    server = await serve(tree := real_tree("dmtf-mockup.tar.gz", "/public-rackmount1"))
    bmc = await server.read()
    assert bmc.problem == ""
    assert bmc.machine == Machine(
        *("Contoso", "3500", "437XR1138R2", "P79 v1.45 (12/06/2017)", "1.45.455b66-rev4"),
        processors=["Multi-Core Intel(R) Xeon(R) processor 7xxx Series"],  # omits the empty socket and the FPGA
        memory_gib=96,
        power_w=344,
        inlet_c=25,
        temperatures={"CPU1 Temp": 41, "CPU2 Temp": None, "Chassis Intake Temp": 25},
        fans_rpm={"BaseBoard System Fan": 2100, "BaseBoard System Fan Backup": 2050},
    )

    chassis = tree["/Chassis/1U"]
    del chassis["Power"], chassis["Thermal"], tree["/Systems/437XR1138R2"]["MemorySummary"]
    it = (await server.read()).machine
    assert (it.power_w, it.inlet_c, it.temperatures, it.memory_gib) == (
        374,
        24.8,
        {"Intake": 24.8, "Exhaust": 40.5},
        96,
    )
    assert list(it.fans_rpm.values()) == [2200, 2400, 1490, 1490]

    del chassis["EnvironmentMetrics"], chassis["ThermalSubsystem"]
    it = (await server.read()).machine
    assert (it.power_w, it.inlet_c, it.temperatures["CPU #1 Temperature"]) == (374, 24.8, 44)


@pytest.mark.parametrize(("second", "total"), [(450, 850), (0, 400), (None, None)])
async def test_supplies_are_summed_only_if_all_of_them_report(serve, second, total):
    supplies = [{"PowerInputWatts": 400}, {"PowerInputWatts": second}, {"Status": {"State": "Absent"}}]
    power = {"PowerControl": [{"PowerConsumedWatts": 0}], "PowerSupplies": supplies}
    assert (await (await serve(small_tree() | {"/Power": power})).read()).machine.power_w == total


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
async def test_a_self_signed_certificate_is_refused_until_it_is_named(serve, tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out bmc.pem"
    arguments = [*command.split(), "-subj", "/CN=bmc", "-addext", "subjectAltName=IP:127.0.0.1"]
    await asyncio.to_thread(subprocess.run, arguments, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "bmc.pem", tmp_path / "key.pem")
    server = await serve(small_tree(), ssl=context)

    assert "not trusted" in (await server.read()).problem
    assert "Name a PEM file" in (await server.read(ca_file=str(tmp_path / "key.pem"))).problem
    assert server.asked == []
    assert (await server.read(ca_file=str(tmp_path / "bmc.pem"))).machine == SMALL
    assert (await server.read(verify_tls=False)).machine == SMALL


async def test_a_dead_bmc_leaves_the_inventory_and_no_stale_reading(serve):
    server = await serve(small_tree())
    bmc = await server.read()
    await server.close()
    assert await bmc.poll() == poller.POLL_S
    assert "cannot be reached" in bmc.problem
    it = bmc.machine
    assert (it.model, it.power_w, it.inlet_c) == ("ESC8000", None, None)
    assert {*it.temperatures.values(), *it.fans_rpm.values()} == {None}


@pytest.mark.parametrize("limit", ["REQUEST_TIMEOUT_S", "POLL_TIMEOUT_S"])
async def test_a_slow_bmc_is_given_up_on_and_read_again_later(serve, monkeypatch, limit):
    server = await serve(small_tree() | {"/Power": lambda request: asyncio.Event().wait()})
    with monkeypatch.context() as patch:
        patch.setattr(client, limit, 0.05)
        bmc = await server.read()
    assert "did not answer in time" in bmc.problem
    server.tree = small_tree()
    await bmc.poll()
    assert (bmc.machine, bmc.problem) == (SMALL, "")


async def test_it_polls_through_failures_until_it_is_cancelled(serve, monkeypatch):
    answers, third_poll = [status(503), status(500)], asyncio.Event()

    async def root(request):
        if not answers:
            third_poll.set()
            await asyncio.Event().wait()
        return await answers.pop()(request)

    async def keep_polling():
        for now in itertools.count(step=poller.POLL_S):
            await sensors.follow_bmc(now)

    settings = (await serve({"": root})).reader()._settings
    sensors = SensorReader(SimpleNamespace(config=SimpleNamespace(bmc=settings)), None)
    running = asyncio.create_task(keep_polling())
    await third_poll.wait()
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()
    assert "status 503" in sensors.bmc.problem


@pytest.mark.parametrize(
    ("password", "requests", "wait_s", "part"), [("wrong", 1, 1800, "refused the login"), ("", 0, 30, "password_env")]
)
async def test_a_bad_password_does_not_lock_the_account(serve, monkeypatch, password, requests, wait_s, part):
    monkeypatch.setenv("BMC_PASSWORD", password)
    server = await serve(small_tree())
    bmc = server.reader()
    assert (await bmc.poll(), len(server.asked), bmc.machine) == (wait_s, requests, None)
    assert part in bmc.problem


async def test_an_incomplete_inventory_is_reported_until_it_is_whole(serve):
    server = await serve(small_tree() | {"/Systems": status(503)})
    bmc = await server.read()
    server.tree = small_tree()
    for _ in range(poller.POLLS_PER_INCOMPLETE_INVENTORY):
        assert (bmc.machine.model, bmc.machine.power_w, "503" in bmc.problem) == (None, 900, True)
        await bmc.poll()
    assert (bmc.machine, bmc.problem) == (SMALL, "")


async def not_http(request):
    request.transport.write(b"SSH-2.0\r\n\r\n")
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    ("answer", "part"),
    [
        (b"<html>", "not JSON"),
        (b'"\xff"', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b" " * (3 << 20), "over 2 MiB"),
        (status(403), "ReadOnly role"),
        (not_http, "does not speak HTTP"),
        ([1, 2], "lists no system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_garbage_is_named(serve, answer, part):
    bmc = await (await serve({"": answer})).read()
    assert bmc.machine is None
    assert part in bmc.problem


async def test_no_mistyped_field_crashes_it(serve, caplog):
    server = await serve({})
    whole = small_tree()
    for path, key in [(each, key) for each in whole for key in whole[each]]:
        for junk in (None, "x", [[], 1, {"@odata.id": 1, "Name": [], "ReadingCelsius": 10**30}], {"Count": 1e300}):
            server.tree = copy.deepcopy(whole)
            server.tree[path][key] = junk
            bmc = server.reader(verify_tls=False)
            await bmc.poll()
            assert bmc.machine.power_w in (900, None)
    assert "Reading the BMC failed" not in caplog.text


async def test_the_password_goes_to_no_other_host(serve, monkeypatch):
    other, server = await serve(small_tree()), await serve(small_tree())
    monkeypatch.setenv("http_proxy", other.url)
    elsewhere = f"{other.url}{V1}/Power"
    server.tree["/Moved"] = status(307, Location=elsewhere)
    tricks = [elsewhere.removeprefix("http:"), elsewhere.replace("http://", f"{server.url}@")]
    for address in [elsewhere, *tricks, f"{V1}/Moved"]:
        server.tree["/Chassis/Self"]["Power"] = {"@odata.id": address}
        bmc = await server.read()
        assert (bmc.machine.power_w, bmc.machine.inlet_c, other.asked) == (None, 21, [])
        assert "bmc.url" in bmc.problem
    server.tree["/Chassis/Self"]["Power"] = {"@odata.id": f"{server.url}{V1}/Power"}
    assert (await server.read()).machine == SMALL


async def test_pages_sensors_and_requests_are_bounded(serve, monkeypatch):
    tree = small_tree() | {"/Thermal": {"Temperatures": [{"Name": "x" * 500}] * 1000}}
    for page in range(100):
        tree[f"/Systems?$skip={page}"] = tree["/Systems"] | {"Members@odata.nextLink": f"{V1}/Systems?$skip={page + 1}"}
    tree["/Systems"] = tree["/Systems?$skip=0"]
    server = await serve(tree)
    names = (await server.read()).machine.temperatures
    assert (len(names), max(map(len, names))) == (512, len("x" * 100 + " (512)"))
    assert (sum("$skip" in path for path in server.asked), server.asked.count("/Systems/Self")) == (15, 1)

    monkeypatch.setattr(client, "MAX_REQUESTS", 5)
    assert "over 5 requests" in (await server.read()).problem
