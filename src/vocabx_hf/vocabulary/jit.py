"""Compile the hot loops, keeping the machine code on disk wherever that is possible."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the install nor the home folder can be written: compile on each run.
        return numba.njit(nogil=True)(function)
