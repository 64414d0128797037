"""A report's JSON as a page to read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sennit.bench import report
from sennit.bench.comm.selftest import hardware
from sennit.bench.report import SENNIT, Report, Row

Data = dict[str, Any]

_MOST_NOTES = 10
_CAVEATS = {
    hardware.CPU: "**The ranks ran on the CPU. These are not multi-GPU figures.**",
    hardware.SHARED: "**Ranks share a GPU, and take turns on it. These are not multi-GPU figures:** "
    "the times are mostly waits for a turn, and say nothing of a link.",
}
_COLUMNS = {
    f"{SENNIT} sizes": "with `sizes=` and equal entries",
    f"{SENNIT} uneven": "the same total, with the last rank idle",
    "registered": "from a registered buffer",
    "two-calls": "Sennit's `all_reduce`, then `mhc.post_pre`",
    "three-calls": "Sennit's `reduce_scatter`, `mhc.post_pre` and `all_gather`. FP8 values and scales travel "
    "in one buffer, and stay in it",
    "four-calls": "the same, with a gather each for the values and the scales",
    "unsharded": "Sennit's `all_reduce`, then `mhc.post_pre` of every token on every rank",
    "nccl, gloo": "the call, or a boundary's two or three calls, by `torch.distributed`",
    "push…, pull…": "that kernel, forced",
}


def render(data: Data, verdict: str) -> str:
    summary = f"{data['world_size']} ranks, {data['date']}{', with `--quick`' * data['quick']}."
    blocks = ["# Sennit's collectives", f"**{verdict}** {summary}", *_caveat(data)]
    if data["left_out"]:
        blocks.append(f"`--steps` left out {', '.join(data['left_out'])}.")
    return (
        "\n\n".join([*blocks, *_machine(data["ranks"]), *_steps(data["steps"]), *_times(data), *_model(data)])
        + "\n"
    )


def _caveat(data: Data) -> list[str]:
    return [_CAVEATS[data["placement"]]] if data["placement"] in _CAVEATS else []


def _machine(ranks: Sequence[Data]) -> Iterator[str]:
    if not ranks:
        return
    yield "## Machine"
    yield ", ".join(f"{name} {version}" for name, version in ranks[0]["versions"].items()) + "."
    if settings := ranks[0]["settings"]:
        yield "Rank 0 has " + ", ".join(f"`{name}={value}`" for name, value in settings.items()) + "."
    yield _table(
        ("rank", "device", "name", "target", "SMs or cores", "shares a GPU with", "has peer access to"),
        (
            (
                rank,
                *(own[key] for key in ("device", "name", "target", "processors")),
                _listed(
                    i for i, other in enumerate(ranks) if i != rank and own["card"] == (other["card"] or "")
                ),
                _listed(i for i, other in enumerate(ranks) if own["peer_access"].get(other["card"])),
            )
            for rank, own in enumerate(ranks)
        ),
    )
    if topology := ranks[0]["topology"]:
        yield f"```\n{topology}\n```"


def _steps(steps: dict[str, Data]) -> Iterator[str]:
    yield "## Steps"
    yield _table(
        ("step", "result", "cases", "seconds", "checks or times"),
        (
            (
                name,
                step["status"].replace("failed", "**failed**"),
                step["cases"] or "",
                step["seconds"],
                step["about"],
            )
            for name, step in steps.items()
        ),
    )
    for name, step in steps.items():
        if notes := step["notes"]:
            yield f"{name} {'was ' * (step['status'] == 'skipped')}{step['status']}:"
            yield "\n".join(f"- {' '.join(note.split())}" for note in notes[:_MOST_NOTES])
        if len(notes) > _MOST_NOTES:
            yield f"report.json has {len(notes) - _MOST_NOTES} more."


def _times(data: Data) -> Iterator[str]:
    if not data["tables"]:
        return
    yield "## Times"
    yield from _caveat(data)
    yield "Microseconds a call on the slowest rank, for bf16. In brackets is a column's time over Sennit's."
    yield _table(("column", "is"), _COLUMNS.items())
    for name, saved in data["tables"].items():
        yield f"### {data['steps'][name]['about']}, with {data['placement']}"
        yield _times_table(report.from_json(saved))


def _times_table(table: Report) -> str:
    def cell(row: Row, column: str) -> str:
        if (time := row.time(column)) is None:
            return "failed" if column in row.results else ""
        ratio = None if column == SENNIT else row.speedup(column)
        return f"{time:.1f}" + (f" ({ratio:.2f}x)" if ratio else "")

    columns = (SENNIT, *table.peers)
    rows = [(*row.shape.values(), *(cell(row, column) for column in columns)) for row in table.rows]
    means = table.speedups()
    mean = [f"{means[peer]['geometric_mean']:.2f}x" if peer in means else "" for peer in table.peers]
    shape = table.rows[0].shape
    return _table((*shape, *columns), [*rows, ("geometric mean", *[""] * len(shape), *mean)])


def _model(data: Data) -> Iterator[str]:
    model = data["model"]
    if not model["times"]:
        return
    yield "## The all-reduce beside its model"
    yield (
        f"The model is of H100s with NVLink: a base of {model['base']:g} µs, {model['latency']:g} µs a "
        f"crossing and {model['bandwidth'] / 1e9:g} GB/s. A star marks the kernel that a call gets."
        + ("" if data["multi_gpu"] else f" **It does not describe {data['placement']}.**")
    )
    yield _table(
        ("bytes", "kernel", "measured", "model", "measured over model"),
        (
            (
                entry["bytes"],
                entry["kernel"] + " \\*" * entry["chosen"],
                f"{entry['measured']:.1f}",
                f"{entry['model']:.1f}",
                f"{entry['measured'] / entry['model']:.2f}x",
            )
            for entry in model["times"]
        ),
    )


def _listed(ranks: Iterable[int]) -> str:
    return ", ".join(map(str, ranks)) or "none"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, ["---"] * len(headings), *rows))
