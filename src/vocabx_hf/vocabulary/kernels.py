"""What the compiled loops share: compiling and caching them, their threads, and hashes of strings and runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

from vocabx_hf.progress import warn

# Work is dealt out to a fixed number of threads, so that results are the same on any machine.
N_THREADS = 2

Array = NDArray[Any]
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SEED = np.uint64(0x243F6A8885A308D3)


def in_threads(work: Callable[[int], Result]) -> list[Result]:
    """Call `work` with each thread's number."""
    with ThreadPoolExecutor(N_THREADS) as pool:
        return list(pool.map(work, range(N_THREADS)))


def compiled(function: Function) -> Function:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the install nor the home folder can be written: compile on each run.
        return numba.njit(nogil=True)(function)


class _CompileNotice(event.Listener):
    """Numba fires this event when it compiles, and not when it finds the code in its cache."""

    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].py_func.__module__.startswith("vocabx_hf."):
            self.given = True
            warn("compiling the inner loops. This happens once, and takes about a minute.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def hash_strings(strings: Sequence[bytes]) -> tuple[Array, Array]:
    """(hash, scale) of each string. The hash of `a + b` is `hash[a] * scale[b] + hash[b]`."""
    lengths = np.array([len(string) for string in strings], np.int64)
    return _hash(np.frombuffer(b"".join(strings), np.uint8), lengths)


@compiled
def _hash(data: Array, lengths: Array) -> tuple[Array, Array]:
    hashes = np.zeros(len(lengths), np.uint64)
    scales = np.ones(len(lengths), np.uint64)
    at = 0
    for i in range(len(lengths)):
        for _ in range(lengths[i]):
            hashes[i] = hashes[i] * _MULTIPLIER + np.uint64(data[at]) + np.uint64(1)
            scales[i] *= _MULTIPLIER
            at += 1
    return hashes, scales


@compiled
def mixed(key: np.uint64, value: int) -> np.uint64:
    """The key of a run of numbers with one more at its end. Runs start from `SEED`."""
    key = (key ^ np.uint64(value)) * _MULTIPLIER
    return key ^ (key >> np.uint64(29))


@compiled
def keys_of_runs(values: Array, starts: Array, ends: Array) -> Array:
    keys = np.full(len(starts), SEED)
    for run in range(len(starts)):
        for at in range(starts[run], ends[run]):
            keys[run] = mixed(keys[run], values[at])
    return keys


class Interner:
    """Gives each new key the next number.

    >>> numbers, firsts = Interner().add(np.array([7, 9, 7], np.uint64))
    >>> numbers.tolist(), firsts.tolist()
    ([0, 1, 0], [0, 1])
    """

    def __init__(self) -> None:
        self.table = np.zeros((1024, 2), np.uint64)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, keys: Array) -> tuple[Array, Array]:
        """Each key's number, and where each new key first occurs."""
        self.table, numbers, firsts = _add(self.table, self._size, keys)
        self._size += len(firsts)
        return numbers, firsts


@compiled
def number_of(table: Array, key: np.uint64) -> int:
    """A key's number in an `Interner`'s table, or -1."""
    return np.int64(table[_slot(table, key), 1]) - 1  # type: ignore[return-value]


@compiled
def _slot(table: Array, key: np.uint64) -> int:
    slot = np.int64((key * _MULTIPLIER) >> np.uint64(32)) & (len(table) - 1)
    while table[slot, 1] and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot  # type: ignore[return-value]


@compiled
def _add(table: Array, size: int, keys: Array) -> tuple[Array, Array, Array]:
    numbers, firsts = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    n_new = at = 0
    while at < len(keys):
        if 2 * (size + n_new) >= len(table):
            old, table = table, np.zeros((2 * len(table), 2), np.uint64)
            for row in range(len(old)):
                if old[row, 1]:
                    slot = _slot(table, old[row, 0])
                    table[slot, 0], table[slot, 1] = old[row, 0], old[row, 1]
        at, n_new = _fill(table, size, keys, numbers, firsts, at, n_new)
    return table, numbers, firsts[:n_new].copy()


@compiled
def _fill(table: Array, size: int, keys: Array, numbers: Array, firsts: Array, at: int, n_new: int) -> tuple[int, int]:
    """Number keys until the table is half full."""
    while at < len(keys) and 2 * (size + n_new) < len(table):
        slot = _slot(table, keys[at])
        if not table[slot, 1]:
            firsts[n_new] = at
            n_new += 1
            table[slot, 0], table[slot, 1] = keys[at], size + n_new
        numbers[at] = table[slot, 1] - np.uint64(1)
        at += 1
    return at, n_new
