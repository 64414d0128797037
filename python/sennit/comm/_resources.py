"""A rank's memory, which is freed only when no graph uses it and no other process maps it."""

import os
import threading

from sennit._runtime.rendezvous import Rendezvous
from sennit.comm._peers import Peers
from sennit.comm._registry import Registry

_retired: list["Resources"] = []
_freeing = threading.Lock()
os.register_at_fork(after_in_child=_retired.clear)


class Resources:
    """Linux keeps host memory for as long as any process maps it. A GPU's driver does not promise that."""

    def __init__(self, rendezvous: Rendezvous | None, *, on_gpu: bool) -> None:
        self.peers: Peers | None = None
        self.registry: Registry | None = None
        self._rendezvous = rendezvous
        self._on_gpu = on_gpu
        self._is_unmapped = False
        self._process = os.getpid()

    def retire(self, patience: float = 0) -> None:
        """Frees them now, or else in a later `free_retired`. It waits `patience` seconds for the others."""
        if os.getpid() != self._process:
            return
        rendezvous, all_came = self._rendezvous, False
        try:
            self._unmap()
            if rendezvous is not None:
                rendezvous.announce("closed")
                all_came = (
                    self.peers is not None and patience > 0 and rendezvous.all_announce("closed", patience)
                )
        finally:
            if not self._try_to_free(patience if all_came else 0):
                _retired.append(self)
        free_retired()

    def free(self) -> None:
        if self.peers is not None:
            self.peers.destroy()
        if self.registry is not None:
            self.registry.clear()
        self.peers = self.registry = None

    def _unmap(self) -> bool:
        if not self._is_unmapped and (self.peers is None or self.peers.disconnect()):
            self._is_unmapped = True
            if self._rendezvous is not None:
                self._rendezvous.announce("unmapped")
        return self._is_unmapped

    def _try_to_free(self, patience: float = 0) -> bool:
        is_unused = self._unmap()
        if self._rendezvous is not None:
            if is_unused and self._on_gpu and self.peers is not None:
                is_unused = self._rendezvous.all_announce("unmapped")
            self._rendezvous.leave(for_good=is_unused, patience=patience)
        if is_unused:
            self.free()
        return is_unused


def free_retired() -> None:
    if not _freeing.acquire(blocking=False):  # the collector may retire another in the middle of this
        return
    try:
        for resources in list(_retired):
            if resources._try_to_free():
                _retired.remove(resources)
    finally:
        _freeing.release()
