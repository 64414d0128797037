"""Says what Sennit serves in a model, and what it leaves to the library that runs the model, and why."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

NOT_FP8 = "they are not FP8 in blocks"


class Finding(NamedTuple):
    kind: str  # a noun whose plural ends in s
    name: str  # the module's
    obstacle: str | None = None


def logger(engine: str) -> logging.Logger:
    return logging.getLogger(f"{engine}.sennit")  # under the logger that the engine has set up


def text(library: str, findings: Iterable[Finding]) -> str:
    """A line for each kind and reason, with what is served first."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for kind, name, obstacle in sorted(findings, key=lambda each: each.obstacle is not None):
        groups.setdefault((kind, obstacle), []).append(name.rpartition(".")[2])
    lines = []
    for (kind, obstacle), names in groups.items():
        what = f"{len(names)} {kind}{'s' * (len(names) > 1)} ({', '.join(dict.fromkeys(names))})"
        lines.append(
            f"Sennit leaves {what} to {library}, because {obstacle}."
            if obstacle
            else f"Sennit serves {what}."
        )
    return "\n".join(lines)
