"""A rank's memory, which is freed only when no graph uses it and no other process maps it."""

import os
import threading

from sennit._rendezvous import Rendezvous
from sennit.comm._peers import Peers
from sennit.comm._registry import Registry

_retired: list["Resources"] = []
_freeing = threading.Lock()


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
        try:
            self._unmap()
            if self._rendezvous is not None:
                self._rendezvous.announce("closed")
                if self.peers is not None and patience > 0:
                    self._rendezvous.all_announce("closed", patience)
        finally:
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

    def _try_to_free(self) -> bool:
        if os.getpid() != self._process or not self._unmap():
            return False
        if self._rendezvous is not None:
            if self._on_gpu and self.peers is not None and not self._rendezvous.all_announce("unmapped"):
                return False
            self._rendezvous.leave()
        self.free()
        return True


def free_retired() -> None:
    if not _freeing.acquire(blocking=False):  # the collector may retire another in the middle of this
        return
    try:
        for resources in list(_retired):
            if resources._try_to_free():
                _retired.remove(resources)
    finally:
        _freeing.release()
