"""The thread-local settings under which a fit, and all inference from it, runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import isfunction

import jax
import numpy as np


@contextmanager
def enter_fit_context(device: object = None) -> Iterator[None]:
    """64-bit types, and no NumPy warnings: NaN and infinity are results that the code tests for."""
    default_device = jax.default_device(device or jax.default_device.value)
    with jax.enable_x64(True), np.errstate(all="ignore"), default_device:
        yield


def run_methods_in_fit_context[Class: type](cls: Class) -> Class:
    """Wrap the public methods and properties that a class with a `_device` defines."""

    def wrap_method(function: Callable[..., object]) -> Callable[..., object]:
        @wraps(function)
        def call(self: object, *args: object, **kwargs: object) -> object:
            with enter_fit_context(vars(self)["_device"]):
                return function(self, *args, **kwargs)

        return call

    for name, member in list(vars(cls).items()):
        if isfunction(member) and not name.startswith("_"):
            setattr(cls, name, wrap_method(member))
        elif isinstance(member, property) and member.fget and not name.startswith("_"):
            setattr(cls, name, property(wrap_method(member.fget)))
    return cls
