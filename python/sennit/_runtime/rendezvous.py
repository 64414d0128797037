"""Small messages between all ranks, through their process group's store.

Unlike a collective, this touches no GPU, works during a capture, and can tell which rank is missing. A store
outlives a group that torchrun restarts, so each rendezvous first agrees on a new namespace for its keys.
"""

import contextlib
import hashlib
import json
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

_GAVE_UP = "gave up"
_GREETINGS = "greetings"
_FIRST_LEAVE = 1 << 24  # one counter holds two counts, so that a rank leaves in one request
_BUSY_SECONDS, _LONGEST_NAP = 0.002, 0.1

_namespaces = {_GREETINGS}  # each that this process has been in


def _poll(ready: Callable[[], object], seconds: float) -> bool:
    """Whether it became ready in time. Ctrl-C does not end the store's own wait."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited > _BUSY_SECONDS:
            time.sleep(min(waited / 10, _LONGEST_NAP))
    return True


class Rendezvous:
    """All ranks make it together, with the same `purpose`. A failure's message ends with `consequence`."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, purpose: str, consequence: str) -> None:
        self._consequence = consequence
        self.rank = group.rank()
        self.world_size = group.size()
        self.timeout = timeout
        self.failure: str | None = None
        # Or a store's server would outlive destroy_process_group.
        self._group: Callable[[], dist.ProcessGroup | None] = weakref.ref(group)
        self._round = 0
        self._has_left = False
        with self._failing_with_the_store():
            try:
                self._namespace = self._greet()
                _namespaces.add(self._namespace)
                self.exchange(purpose)  # all have read the greetings
            finally:
                self._store(_GREETINGS).delete_key(str(self.rank))
            if self.rank == 0:
                self._delete_keys(
                    lambda namespace: namespace not in _namespaces
                )  # those of a group that died

    def check(self) -> None:
        if self.failure is not None:
            raise RuntimeError(self.failure)

    def fail(self, reason: str) -> RuntimeError:
        self.failure = self.failure or f"{reason}. {self._consequence}"
        return RuntimeError(self.failure)

    def exchange(self, call: str, value: object = None) -> list[Any]:
        """Every rank's `value`, which is JSON. All must give the same `call`."""
        self.check()
        self._round += 1
        with self._failing_with_the_store():
            calls, values = zip(*self._trade([call, value]), strict=True)
        for rank, theirs in enumerate(calls):
            if theirs == _GAVE_UP:
                raise self.fail(values[rank])
            if theirs != call:
                raise self.fail(
                    f"ranks disagree: rank {self.rank} called {call}, but rank {rank} called {theirs}"
                )
        return list(values)

    def announce(self, event: str) -> None:
        """This and the next two are for closing, which goes on whatever has failed."""
        with self._unless_the_store_is_lost():
            self._store(self._namespace).set(f"{event}/{self.rank}", "")

    def all_announce(self, event: str, seconds: float = 0) -> bool:
        with self._unless_the_store_is_lost():
            store, keys = self._store(self._namespace), self._keys(event)
            return _poll(lambda: store.check(keys), seconds)
        return False

    def leave(self, *, for_good: bool = True, patience: float = 0) -> None:
        """After a look at the store, which with `for_good` is this rank's last. The last to go clears it.

        Rank 0 usually holds the store, so with `patience` it first waits for the others to leave either way.
        """
        step = int(for_good) + (0 if self._has_left else _FIRST_LEAVE)
        self._has_left = True
        with self._unless_the_store_is_lost():
            store = self._store(self._namespace)
            if self.rank == 0 and patience > 0:
                _poll(lambda: store.add("left", 0) // _FIRST_LEAVE == self.world_size - 1, patience)
            if store.add("left", step) % _FIRST_LEAVE == self.world_size:
                self._delete_keys(lambda namespace: namespace == self._namespace)

    def _store(self, namespace: str | None = None) -> Store:
        group = self._group()
        if group is None:
            raise dist.DistError("its process group has been destroyed")
        return PrefixStore("sennit" if namespace is None else f"sennit/{namespace}", group.get_group_store())

    def _keys(self, topic: object) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(self.world_size)]

    def _delete_keys(self, is_over: Callable[[str], bool]) -> None:
        store = self._store()
        for key in store.list_keys():
            if is_over(key.partition("/")[0]):
                store.delete_key(key)

    @contextlib.contextmanager
    def _failing_with_the_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise self.fail(f"the group's store, which rank 0 usually holds, is lost ({error})") from error

    @contextlib.contextmanager
    def _unless_the_store_is_lost(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self._group = lambda: None  # PyTorch prints a stack trace for each request that fails

    def _late(self, ranks: Sequence[int]) -> str:
        names = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
        return f"{names} did not arrive within the timeout of {self.timeout:g} s"

    def _greet(self) -> str:
        """Agrees on a namespace for the keys, which is a digest of every rank's random number.

        Each rank posts its number and the digest that it sees. One that covers our number is not stale.
        """
        store, keys = self._store(_GREETINGS), [str(rank) for rank in range(self.world_size)]
        own = [secrets.token_hex(8), ""]
        store.set(keys[self.rank], json.dumps(own))
        missing: list[int] = []

        def all_agree() -> bool:
            if not store.check(keys):
                missing.clear()
                return False
            numbers, digests = zip(*map(json.loads, store.multi_get(keys)), strict=True)
            if (namespace := hashlib.sha256("".join(numbers).encode()).hexdigest()[:16]) != own[1]:
                own[1] = namespace
                store.set(keys[self.rank], json.dumps(own))
            missing[:] = [rank for rank, digest in enumerate(digests) if digest != namespace]
            return not missing

        if not _poll(all_agree, self.timeout):
            raise self.fail(self._late(missing or _absent(store, keys)))
        return own[1]

    def _trade(self, message: list[object]) -> list[Any]:
        store, keys = self._store(self._namespace), self._keys(self._round)
        store.set(keys[self.rank], json.dumps(message))
        reason: str | None = f"rank {self.rank} was interrupted while it waited"
        try:
            reason = self._await(store, keys)
        finally:
            if reason is not None:
                self.fail(reason)
                store.set(keys[self.rank], json.dumps([_GAVE_UP, reason]))  # for one that is only late
        self.check()
        messages = [json.loads(text) for text in store.multi_get(keys)]
        store.delete_key(f"{self._round - 1}/{self.rank}")  # all are past that round
        return messages

    def _await(self, store: Store, keys: list[str]) -> str | None:
        """Why not all of `keys` came, if they did not."""
        deadline, closings = time.monotonic() + self.timeout, self._keys("closed")
        while not _poll(lambda: store.check(keys), min(self.timeout, 1)):
            for rank in _absent(store, keys):
                if store.check([closings[rank]]) and not store.check([keys[rank]]):
                    return f"ranks disagree: rank {rank} has closed its communicator"
            if time.monotonic() > deadline and (absent := _absent(store, keys)):
                return self._late(absent)
        return None


def _absent(store: Store, keys: Sequence[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]
