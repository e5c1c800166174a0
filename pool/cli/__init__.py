"""The `pool` command. Each command imports what it needs when it runs, so that the light ones start quickly."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from pool.cli import keys
from pool.cli.bench_options import BenchOptions
from pool.cli.common import Json, amount, state_folder, with_options_of
from pool.cli.output import printable
from pool.cli.usage import UsageOptions, show_usage
from pool.config.locations import Locations
from pool.control.operations.messages import AddGpu, Apply, Move, RemoveGpu, Request, Restart, Upgrade
from pool.domain.desired import DEFAULT_DRAIN_S
from pool.engines.stub.faults import EngineFault
from pool.errors import PoolError, UsageError
from pool.node.hardware.simulated import MAX_GPUS, Fault

app = typer.Typer(
    help="Serve many models from one host's GPUs at one OpenAI-compatible address. To try it with no GPU, run "
    "`pool up --stub 4`.",
    epilog="POOL_STATE_DIR names the folder of the pool that a command acts on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Gpu = Annotated[str, typer.Argument(help="A GPU's id, index or PCI address.")]
_CANCELS = "Cancel any automatic change, such as a rebalancing, instead of waiting for it."
Force = Annotated[bool, typer.Option("--force", help=f"Go on even if a model is left with no replica. {_CANCELS}")]
Drain = Annotated[
    float,
    amount("SECONDS", 0, 86400, "How long running requests get to finish. The rest move to another replica, or end."),
]
Plants = Annotated[
    list[str] | None,
    typer.Option(
        "--plant",
        metavar="INDEX=FAULT",
        help="With --stub, give GPUs a fault, as in 0=narrow-link, 0=hang@30 (after 30 s) or 0,1=corrupt-copies. "
        f"The faults of the hardware are {', '.join(Fault)}. "
        f"`pool up` also takes those of an engine: {', '.join(EngineFault)}.",
    ),
]
_DEFAULT_CATALOG = "[default: $POOL_CONFIG, ./models.toml, or the shipped catalog]"
Catalog = Annotated[Path | None, typer.Option(metavar="FILE", help=f"The catalog of models.  {_DEFAULT_CATALOG}")]
CatalogIfStopped = Annotated[
    Path | None, typer.Option(metavar="FILE", help=f"The catalog to use if no pool is running.  {_DEFAULT_CATALOG}")
]


def _count(meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, max=MAX_GPUS, help=meaning)
    return option


def _locations(config: Path | None) -> Locations:
    return Locations(config=config) if config else Locations()


def _change(kind: type[Request], as_json: bool, **fields: Any) -> None:
    from pool.cli.operations import change

    change(state_folder(), kind(**fields), as_json)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpu-pool {version('gpu-pool')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def up(
    stub: Annotated[int | None, _count("Use N simulated GPUs and the stub engine.")] = None,
    cpu: Annotated[int | None, _count("Use N CPU slots in place of GPUs. It needs a CPU build of vLLM.")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The API's address.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="The API's port; 0 picks one.  [default: 8000]")] = None,
    ops_port: Annotated[
        int | None,
        typer.Option(metavar="P", help="The port of the dashboard, the metrics and the admin API.  [default: 8001]"),
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Allow a --host beyond loopback although no API key exists.")
    ] = False,
    config: Catalog = None,
    plants: Plants = None,
) -> None:
    """Run the pool in the foreground, on the host's GPUs by default. Ctrl-C drains and stops it."""
    from pool.cli.hosts import HostOptions
    from pool.cli.start import start

    flags = {"host": host, "port": port, "ops_port": ops_port, "allow_anonymous": allow_anonymous or None}
    start(_locations(config), flags, HostOptions(stub, cpu, plants or []))


@app.command()
def stub(
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="The port, on 127.0.0.1; 0 picks one.")
    ] = 8000,
    replies: Annotated[Path | None, typer.Option(metavar="FILE", help="Scripted answers and errors, in TOML.")] = None,
    as_json: Json = False,
) -> None:
    """Serve instant answers for an application's tests. It is the real router, and takes any model name."""
    from pool.cli.stub import run_stub

    run_stub(port, replies, as_json)


@app.command()
def down(as_json: Json = False) -> None:
    """Stop the pool. Running requests get drain_s, 30 s by default, to finish."""
    from pool.cli.running import stop_pool

    stop_pool(state_folder(), as_json)


@app.command()
def status(
    wait: Annotated[
        float | None,
        amount("SECONDS", 0, 86400, "Wait until every engine is ready; exit 1 if not."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing the dashboard in the terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Show the verdict on the pool, each GPU and each model."""
    from pool.cli.running import show_status
    from pool.cli.watch import keep_showing

    if watch and wait is not None:
        raise UsageError("Use --watch or --wait, not both.")
    if watch:
        return keep_showing(state_folder(), as_json)
    show_status(state_folder(), wait, as_json)


@app.command()
def why(
    request_id: Annotated[
        str, typer.Argument(help="The response's x-request-id header, or the id that the caller sent.")
    ],
    as_json: Json = False,
) -> None:
    """Explain how a request fared, or why it was refused. Needs no running pool."""
    from pool.cli.why import explain

    explain(request_id, as_json)


@app.command()
def logs(
    gpu: Annotated[
        str,
        typer.Argument(
            help="A GPU's id; or requests, router, ray, probe, download or upgrade. "
            "In a running pool, also a GPU's index or address, or a model's name."
        ),
    ],
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=0, help="How many of the last lines.")] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    as_json: Json = False,
) -> None:
    """Show the log of an engine, or of another part of the pool. Needs no running pool."""
    from pool.cli.log_view import show_log

    show_log(state_folder(), gpu, lines, follow, as_json)


@app.command()
def gpus(config: Catalog = None, as_json: Json = False) -> None:
    """List the GPUs of the host, and of its LIQID chassis. Needs no running pool."""
    from pool.cli.inventory import show_gpus

    show_gpus(_locations(config), as_json)


@app.command()
def check(
    stub: Annotated[int | None, _count("Check N simulated GPUs.")] = None,
    cpu: Annotated[int | None, _count("Run the probe on N CPU slots.")] = None,
    config: CatalogIfStopped = None,
    plants: Plants = None,
    as_json: Json = False,
) -> None:
    """Test the GPUs, their fabric and the model folder. Exits 1 if a GPU fails. Needs no running pool."""
    from pool.cli.check import check
    from pool.cli.hosts import HostOptions

    check(_locations(config), HostOptions(stub, cpu, plants or []), as_json)


@app.command()
def selftest(
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a JSON file for a vendor or a bug report, with no secrets."),
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help="A model; it may be repeated.  [default: all]")
    ] = None,
    seconds: Annotated[float, amount("S", 1, 600, "The length of each load test.")] = 20,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even if the pool has traffic.")] = False,
    config: CatalogIfStopped = None,
    as_json: Json = False,
) -> None:
    """Test a running pool's answers, speed and hardware. Exits 1 if a check fails."""
    from pool.cli.selftest import Options, selftest

    selftest(_locations(config), Options(models or [], seconds, report, yes, as_json))


@app.command()
def pull(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help="Names or aliases.  [default: the whole catalog]")
    ] = None,
    config: Catalog = None,
    as_json: Json = False,
) -> None:
    """Download models' weights, or resume a download. Exits 1 if one fails. Needs no pool and no GPU."""
    from pool.cli.pull import pull

    pull(_locations(config), models or [], as_json)


@app.command()
def add_gpu(
    gpu: Annotated[
        str | None,
        typer.Argument(
            help="Its id, index or PCI address; with --attach, its name in the chassis.  [default: a free GPU]"
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its model.  [default: the one that needs it most]")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help=_CANCELS)] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="First take a GPU from the LIQID chassis that models.toml names.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what --attach would do.")] = False,
    as_json: Json = False,
) -> None:
    """Check a GPU, and load a model on it. Returns once it serves. Ctrl-C cancels that, but detaches no GPU."""
    _change(AddGpu, as_json, gpu=gpu, model=model, force=force, attach=attach, dry_run=dry_run)


@app.command()
def remove_gpu(gpu: Gpu, force: Force = False, drain: Drain = DEFAULT_DRAIN_S, as_json: Json = False) -> None:
    """Drain a GPU, and keep it out of the pool."""
    _change(RemoveGpu, as_json, gpu=gpu, force=force, drain_s=drain)


@app.command()
def move(
    gpu: Gpu,
    model: Annotated[str, typer.Argument(help="A model's name or alias.")],
    force: Force = False,
    drain: Drain = DEFAULT_DRAIN_S,
    as_json: Json = False,
) -> None:
    """Drain a GPU, and give it to another model."""
    _change(Move, as_json, gpu=gpu, model=model, force=force, drain_s=drain)


@app.command()
def restart(
    gpu: Annotated[str | None, typer.Argument(help="Its id, index or PCI address.  [default: all GPUs]")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Restart this model's replicas.")] = None,
    force: Force = False,
    drain: Drain = DEFAULT_DRAIN_S,
    as_json: Json = False,
) -> None:
    """Drain and restart engines, one at a time."""
    if gpu is not None and model is not None:
        raise UsageError("Give a GPU or --model, not both.")
    _change(Restart, as_json, gpu=gpu, model=model, force=force, drain_s=drain)


@app.command()
def apply(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the difference.")] = False,
    force: Force = False,
    drain: Drain = DEFAULT_DRAIN_S,
    as_json: Json = False,
) -> None:
    """Reread models.toml, and change what differs. A failure restores the old engines."""
    _change(Apply, as_json, dry_run=dry_run, force=force, drain_s=drain)


@app.command()
def upgrade(as_json: Json = False) -> None:
    """Switch the running pool to the installed version. No model is reloaded, and no request fails."""
    _change(Upgrade, as_json)


@app.command()
def advise(as_json: Json = False) -> None:
    """Suggest GPU moves, and the best use of one more GPU."""
    from pool.cli.advise import show_advice

    show_advice(state_folder(), as_json)


app.add_typer(keys.app, name="keys")


@app.command(help=UsageOptions.__doc__)
@with_options_of(UsageOptions)
def usage(**given: Any) -> None:
    show_usage(UsageOptions(**given))


@app.command()
def admin_token(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace the token. The old one stops at once.")] = False,
    as_json: Json = False,
) -> None:
    """Print the token of the admin API on the ops port. That API is closed until this command has made one."""
    from pool.cli.admin import show_token

    show_token(rotate, as_json)


@app.command()
def audit(
    subject: Annotated[str | None, typer.Argument(help="A key's name or an operation's id.  [default: all]")] = None,
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=1, max=10**6, help="How many changes.")] = 100,
    as_json: Json = False,
) -> None:
    """Show who changed the keys and the pool. Needs no running pool."""
    from pool.cli.admin import show_audit

    show_audit(lines, subject, as_json)


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The zip file to write.")], as_json: Json = False) -> None:
    """Copy the pool's state into one zip file. The pool may be running.

    The file holds the keys, the admin token, the ledger, the files, the batches and the placement. It does not hold
    models.toml or the logs.
    """
    from pool.cli.admin import back_up

    back_up(file, as_json)


@app.command()
def restore(file: Annotated[Path, typer.Argument(help="A file from `pool backup`.")], as_json: Json = False) -> None:
    """Put a backup into the state folder, while the pool is down. What it replaces is moved aside."""
    from pool.cli.admin import restore

    restore(file, as_json)


@app.command(help=BenchOptions.__doc__)
@with_options_of(BenchOptions)
def bench(**given: Any) -> None:
    from pool.cli.bench import bench

    bench(BenchOptions(**given))


@app.command()
def fit(
    model: Annotated[str, typer.Argument(help="A catalog name, a Hub id, a folder, or a size such as 72b-fp8.")],
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=100_000_000,
            help="Tokens in one conversation.  [default: its context_length, or the longest that fits]",
        ),
    ] = None,
    card: Annotated[
        str, typer.Option(metavar="NAME", help="A GPU type's name, a size such as 96GB, or host.")
    ] = "mi350p",
    weights: Annotated[str | None, typer.Option(metavar="TYPE", help="Try weights in bf16, fp8 or fp4.")] = None,
    kv: Annotated[str | None, typer.Option(metavar="TYPE", help="Try a KV cache in bf16 or fp8.")] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="GPUs for one replica.  [default: its gpus_per_replica]")
    ] = None,
    share: Annotated[
        float | None, typer.Option(metavar="X", help="A share of one GPU, such as 0.25.  [default: its gpu_share]")
    ] = None,
    config: Catalog = None,
    as_json: Json = False,
) -> None:
    """Show a model's weights, KV cache and sessions on a GPU. Exits 1 if it does not fit. Fetches no weights."""
    from pool.cli.fit import Choices, show_fit

    show_fit(_locations(config), model, card, Choices(context, weights, kv, gpus, share), as_json)


@app.command()
def plan(
    file: Annotated[Path, typer.Argument(help="The jobs, in TOML: see examples/jobs.toml.")],
    config: Catalog = None,
    as_json: Json = False,
) -> None:
    """Find how many GPUs some jobs need, with power and revenue. Exits 1 if no number is enough. Needs no GPU."""
    from pool.cli.plan import show_plan

    show_plan(_locations(config), file, as_json)


def main() -> None:
    try:
        app(prog_name="pool")
    except PoolError as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_status)
