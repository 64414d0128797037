"""Checks that ranks made the same choice.

It goes through the group's store, where a wait can run out. A collective that one rank skips would hang.
"""

import torch.distributed as dist

from sennit._runtime.rendezvous import Rendezvous


def agree(group: dist.ProcessGroup, topic: str, choice: str, timeout: float) -> None:
    """Raises on every rank unless all give the same `choice` on `topic`."""
    rendezvous = Rendezvous(group, timeout, topic, f"Every rank must take part in {topic}")
    try:
        choices = rendezvous.exchange(topic, choice)
    finally:
        rendezvous.leave()
    for rank, theirs in enumerate(choices):
        if theirs != choices[0]:
            raise ValueError(
                f"{topic}: the ranks differ. Rank 0 has {choices[0]}, and rank {rank} has {theirs}"
            )
