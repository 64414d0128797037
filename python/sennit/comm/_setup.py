"""Connecting ranks. Every rank reaches the same outcome."""

import torch

from sennit._runtime import calls
from sennit._runtime.rendezvous import Rendezvous
from sennit.comm._peers import MOST_RANKS, Peers, UnsupportedError
from sennit.comm._resources import Resources


def connect(rendezvous: Rendezvous, device: torch.device, max_bytes: int, resources: Resources) -> str | None:
    """Gives `resources` this rank's end of the direct path, or returns why the group has none."""
    settings = rendezvous.exchange("Communicator", f"max_bytes={max_bytes} on the {device.type} device")
    for rank, theirs in enumerate(settings):
        if theirs != settings[0]:
            raise ValueError(f"max_bytes and device: rank 0 has {settings[0]}, but rank {rank} has {theirs}")
    if max_bytes == 0:
        return "max_bytes is 0"
    if rendezvous.world_size > MOST_RANKS:
        return f"there are more than {MOST_RANKS} ranks"

    try:
        peers = resources.peers = Peers(
            calls.native_device(device), rendezvous.rank, rendezvous.world_size, max_bytes, rendezvous.timeout
        )
    except (RuntimeError, ValueError) as error:
        rendezvous.exchange("Communicator", {"error": str(error)})
        raise
    offers = rendezvous.exchange("Communicator", {"handle": peers.handle.hex()})
    for rank, offer in enumerate(offers):
        if "error" in offer:
            raise RuntimeError(f"rank {rank} could not make its communicator: {offer['error']}")
    obstacle = None
    try:
        peers.connect([bytes.fromhex(offer["handle"]) for offer in offers])
    except UnsupportedError as error:
        obstacle = str(error)
    for rank, theirs in enumerate(rendezvous.exchange("Communicator", obstacle)):
        if theirs is not None:
            peers.disconnect()
            rendezvous.exchange("Communicator")  # no peer maps our memory any more
            resources.free()
            return f"rank {rank} found that {theirs}"
    return None
