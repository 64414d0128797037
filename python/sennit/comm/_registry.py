"""Registered buffers. Every rank reaches the same outcome."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from sennit._runtime import torch_private
from sennit._runtime.rendezvous import Rendezvous
from sennit.comm._peers import Peers, UnsupportedError

_MAP_FIXED = 0x10

_moved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # to shared memory, and still registered


class Registry:
    """The storages that one rank has registered. Holding them keeps their addresses from being reused.

    The other ranks are reached through `rendezvous`, or are the `siblings` in this process.
    """

    def __init__(self, peers: Peers, rendezvous: Rendezvous | None, siblings: Sequence[Peers] = ()) -> None:
        self._peers = peers
        self._rendezvous = rendezvous
        self._siblings = siblings
        self._held: dict[int, tuple[torch.UntypedStorage, bytes]] = {}

    def add(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        own = None if torch_private.storage_id(storage) in self._held else self._export(tensor)
        if own is not None and self._rendezvous is None:
            for sibling in self._open_siblings():
                sibling.attach(own)
        if self._rendezvous is not None and not self._attach_everywhere(self._rendezvous, own):
            own = None
        if own is not None:
            self._held[torch_private.storage_id(storage)] = (storage, own)
        return torch_private.storage_id(storage) in self._held

    def remove(self, tensor: Tensor) -> None:
        key = torch_private.storage_id(tensor.untyped_storage())
        own = self._held[key][1] if key in self._held else None
        if self._rendezvous is not None:
            for handle in _exchange(self._rendezvous, "unregister", own).values():
                self._peers.release(handle)
            self._rendezvous.exchange("unregister")  # no peer maps it any more
        elif own is not None:
            for sibling in self._open_siblings():
                sibling.release(own)
        self._held.pop(key, None)
        _moved.discard(tensor.untyped_storage())

    def clear(self) -> None:
        """Once no peer maps any of them."""
        for storage, _ in self._held.values():
            _moved.discard(storage)
        self._held.clear()

    def _open_siblings(self) -> list[Peers]:
        return [sibling for sibling in self._siblings if sibling.is_connected]

    def _export(self, tensor: Tensor) -> bytes | None:
        needs_file = tensor.is_cpu and self._rendezvous is not None
        storage = tensor.untyped_storage()
        if storage.nbytes() == 0 or torch_private.is_zero_tensor(tensor):
            return None
        fd = _shared_file(tensor) if needs_file else -1
        try:
            return self._peers.register(storage.data_ptr(), storage.nbytes(), fd)
        except UnsupportedError:
            return None

    def _attach_everywhere(self, rendezvous: Rendezvous, own: bytes | None) -> bool:
        """Whether `own` was. A buffer that any rank cannot map is released by all."""
        handles = _exchange(rendezvous, "register", own)
        failed = []
        for rank, handle in handles.items():
            try:
                self._peers.attach(handle)
            except UnsupportedError:
                failed.append(rank)
        refused = set().union(*rendezvous.exchange("register", failed))
        for rank in refused:
            self._peers.release(handles[rank])
        return rendezvous.rank not in refused


def _exchange(rendezvous: Rendezvous, call: str, handle: bytes | None) -> dict[int, bytes]:
    texts = rendezvous.exchange(call, handle and handle.hex())
    return {rank: bytes.fromhex(text) for rank, text in enumerate(texts) if text}


def _shared_file(tensor: Tensor) -> int:
    """The file that holds a CPU tensor's storage, which moves there if that is safe. Else -1."""
    storage = tensor.untyped_storage()
    with contextlib.suppress(RuntimeError):  # one that is shared in some other way stays where it is
        if not storage.is_shared() and _alone_in_its_memory(tensor):
            torch_private.move_to_shared_memory(storage)
            _moved.add(storage)
        fd: int = torch_private.shared_file(storage)
        # Resizing would unmap it, and nothing tells host memory from the next at its address.
        # PyTorch refuses to resize a storage that NumPy has seen.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        return fd
    return -1


def _alone_in_its_memory(tensor: Tensor) -> bool:
    """Whether nothing but the tensor and its base can have the memory's address.

    A storage that came from elsewhere, or that NumPy has seen, cannot be resized. An export by DLPack shows
    only as one more owner of a tensor or of the storage, so any other owner counts.
    """
    storage, base = tensor.untyped_storage(), torch_private.view_base(tensor)
    if not storage.resizable() or tensor.is_pinned() or torch_private.owners_in_cpp(tensor) > 0:
        return False
    if base is not None and torch_private.owners_in_cpp(base) > 1:  # the view
        return False
    return torch_private.storage_use_count(storage) <= (2 if base is None else 3)  # those, and `storage`


def _make_moved_storages_private() -> None:
    """A forked child expects a copy of its own, and its writes would reach its parent's calls."""
    remap = ctypes.CDLL(None).mmap
    for storage in _moved:
        place = (ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()))
        access = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED)
        remap(*place, *access, torch_private.shared_file(storage), ctypes.c_long(0))
    _moved.clear()


os.register_at_fork(after_in_child=_make_moved_storages_private)
