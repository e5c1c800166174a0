"""The options of `pool bench`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pool.bench.sessions import LEAST_CONTEXT, MOST_TURNS
from pool.cli.common import amount
from pool.errors import UsageError

MAX_POINTS = 32
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Preset(StrEnum):
    THROUGHPUT = "throughput"
    INTERACTIVE = "interactive"
    LONG_ANSWERS = "long-answers"
    AGENTS = "agents"


@dataclass
class BenchOptions:
    """Measure a pool, any OpenAI-style address, or a simulation.

    \b
    Presets:
      throughput    concurrency 128
      interactive   the highest concurrency that meets --ttft and --pace, with at most 1% refused, failed or flex
      long-answers  128 tokens in and 2,048 out, at concurrency 8 and 64
      agents        coding agents' runs of many turns, with the SDKs' retries
    """

    preset: Annotated[Preset | None, Argument(case_sensitive=False, metavar="PRESET")] = None
    compare: Annotated[
        bool, Option("--compare", help="Overload temporary stub engines, with admission off, on, and a tuned cap.")
    ] = False
    simulate: Annotated[
        bool, Option("--simulate", help="Simulate a pool in virtual time. Needs no pool and no GPU.")
    ] = False
    url: Annotated[
        list[str] | None,
        Option("--url", metavar="URL", help="An address; repeat it to compare.  [default: the running pool]"),
    ] = None
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The model.  [default: the first that generates; llama-3.3-70b for a stub]"),
    ] = None
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The environment variable that holds the API key.")
    ] = None
    input_tokens: Annotated[
        int | None,
        Option(
            "--input", metavar="N", min=1, max=10**6, help="Tokens in a prompt.  [default: 2048; 128 for long-answers]"
        ),
    ] = None
    output_tokens: Annotated[
        int | None,
        Option(
            "--output",
            metavar="N",
            min=1,
            max=10**6,
            help="Tokens in an answer.  [default: 256; 128 with --compare; 2048 for long-answers]",
        ),
    ] = None
    trace: Annotated[Path | None, Option(metavar="FILE", help="An Azure CSV or Mooncake JSONL trace to replay.")] = None
    concurrency: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="Requests kept open, in one run for each number.  [default: 8, if nothing else sets the load]",
        ),
    ] = None
    rate: Annotated[
        str | None,
        Option(
            metavar="R,...",
            help="New requests a second. A list makes one run for each.  [default with --compare: 4.5 a replica]",
        ),
    ] = None
    runs_per_minute: Annotated[
        str | None,
        Option(metavar="R,...", help="For agents: new runs a minute.  [default: 5; simulated, 0.25 a replica]"),
    ] = None
    turns: Annotated[
        int | None,
        Option(
            metavar="N", min=2, max=MOST_TURNS, help="For agents: the most turns in a run.  [default: 5; simulated, 20]"
        ),
    ] = None
    context: Annotated[
        int | None,
        Option(
            metavar="N",
            min=LEAST_CONTEXT,
            max=10**8,
            help="For agents: shrink the runs to fit N tokens.  [default: the model's context]",
        ),
    ] = None
    seconds: Annotated[
        float | None,
        amount(
            "S",
            1,
            86400,
            "How long to send requests, or to start agents' runs.  [default: 30; 20 with --compare; "
            "120 with --simulate; more for long answers and agents]",
        ),
    ] = None
    unstreamed: Annotated[float, amount("SHARE", 0, 1, "The share of requests that are not streamed.")] = 0
    flex: Annotated[float, amount("SHARE", 0, 1, "The share of requests in the flex tier, which waits for room.")] = 0
    ttft: Annotated[
        float | None, amount("S", 0.001, 10**6, "The target time to first token.  [default: the model's; 2 with --url]")
    ] = None
    pace: Annotated[
        float | None,
        amount("R", 0, 10**6, "The target tokens/s of each stream; 0 for none.  [default: the model's; 30 with --url]"),
    ] = None
    replicas: Annotated[
        int | None, Option(metavar="N", min=1, max=64, help="Replicas for --simulate [4] and --compare [2].")
    ] = None
    ignore_eos: Annotated[bool, Option(help="Force answers to their length, which needs a vLLM-like engine.")] = True
    seed: Annotated[int, Option(metavar="N", help="The random seed for arrival times.")] = 0
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write a picture: .png, .svg or .pdf.")] = None
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False

    @property
    def stub_replicas(self) -> int:
        return self.replicas or (4 if self.simulate else 2)

    def check(self) -> None:
        own_engines = self.simulate or self.compare
        is_agents, unused = self.preset is Preset.AGENTS, self._unused_by_agents()
        conflicts = {
            f"The agents preset does not take {unused}. Leave that out; --runs-per-minute sets the load.": is_agents
            and unused,
            "--runs-per-minute, --turns and --context are for `pool bench agents`.": not is_agents
            and (self.runs_per_minute is not None or self.turns or self.context),
            "Use --concurrency or --rate, not both.": self.concurrency and self.rate,
            "A preset sets the load. Leave it out, or --concurrency and --rate.": self.preset
            and (self.concurrency or self.rate),
            "A trace has its own lengths. Leave out --input, --output and the long-answers preset.": self.trace
            and (self.input_tokens or self.output_tokens or self.preset is Preset.LONG_ANSWERS),
            "--simulate and --compare use stub engines of their own. Leave out --url.": own_engines and self.url,
            "--replicas is for --simulate and --compare.": self.replicas and not own_engines,
        }
        if self.plot:
            is_known = self.plot.suffix.lower() in PLOT_SUFFIXES
            conflicts[f"--plot takes a name that ends in one of {', '.join(PLOT_SUFFIXES)}."] = not is_known
            conflicts[f"--plot: the folder {self.plot.parent} does not exist."] = not self.plot.parent.is_dir()
        for message, found in conflicts.items():
            if found:
                raise UsageError(message)

    def _unused_by_agents(self) -> str:
        flags: dict[str, object] = {"--compare": self.compare, "--concurrency": self.concurrency, "--rate": self.rate}
        flags |= {"--trace": self.trace, "--input": self.input_tokens, "--output": self.output_tokens}
        flags |= {"--unstreamed": self.unstreamed, "--flex": self.flex, "--plot": self.plot}
        return ", ".join(flag for flag, value in flags.items() if value)


def numbers(flag: str, text: str, most: float, whole: bool) -> list[float]:
    try:
        values = [float(each) for each in text.replace(",", " ").split()]
    except ValueError:
        values = []
    if not 0 < len(values) <= MAX_POINTS or not all(0 < it <= most and not (whole and it % 1) for it in values):
        kind = "whole numbers" if whole else "numbers"
        raise UsageError(f"{flag} = {text!r}: use 1 to {MAX_POINTS} {kind} above 0 and up to {most}, such as 4,8,16.")
    return values
