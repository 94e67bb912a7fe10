"""Reject a comparison of a traced column with a label, such as `row["arm"] == "drug"`.

A JAX tracer returns NotImplemented, Python falls back to False, and the jaxpr has no record of it.
A wrapper around the column would be lost in a nested `jit` or `scan`, and could not index an array.
`sys.monitoring` observes the operator's return value at every call site, and changes nothing.
"""

import datetime
import enum
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType

import jax
import jax.numpy as jnp

from laplace_jax.data.codings import Codings

_LABEL_TYPES = (str, bytes, datetime.date, datetime.time, datetime.timedelta, enum.Enum)
_OPERATORS = {jax.core.Tracer.__eq__.__code__, jax.core.Tracer.__ne__.__code__}
_TOOL_IDS = (4, 3, 5, 2, 1, 0)
_active_columns = ContextVar[tuple[Mapping[str, object], Codings] | None]("columns", default=None)


@contextmanager
def reject_label_comparisons(columns: Mapping[str, object], codings: Codings) -> Iterator[None]:
    """Raise TypeError if one of the traced `columns`, or any integer, is compared with a label."""
    _monitor.acquire()
    token = _active_columns.set((columns, codings))
    try:
        yield
    finally:
        _active_columns.reset(token)
        _monitor.release()


class _OperatorMonitor:
    """Holds a `sys.monitoring` tool ID while at least one thread traces a model."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._tool_id = threading.Lock(), 0, 0

    def acquire(self) -> None:
        with self._lock:
            if not self._user_count:
                self._tool_id = next(i for i in _TOOL_IDS if sys.monitoring.get_tool(i) is None)
                sys.monitoring.use_tool_id(self._tool_id, "laplace_jax")
                self._set_events(sys.monitoring.events.PY_RETURN)
            self._user_count += 1

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._set_events(sys.monitoring.events.NO_EVENTS)
                sys.monitoring.free_tool_id(self._tool_id)

    def _set_events(self, events: int) -> None:
        callback = _check_operator_result if events else None
        sys.monitoring.register_callback(self._tool_id, sys.monitoring.events.PY_RETURN, callback)
        for code in _OPERATORS:
            sys.monitoring.set_local_events(self._tool_id, code, events)


_monitor = _OperatorMonitor()


def _check_operator_result(_code: CodeType, _offset: int, result: object) -> None:
    if result is not NotImplemented or (monitored := _active_columns.get()) is None:
        return
    call = inspect.getargvalues(sys._getframe(1))
    operands = [call.locals[name] for name in call.args]
    operands += call.locals[call.varargs] if call.varargs else ()
    tracer, label = operands[0], operands[-1]
    if not isinstance(label, _LABEL_TYPES):
        return
    columns, codings = monitored
    candidates = [name for name, column in columns.items() if column is tracer]
    if not candidates and not jnp.issubdtype(tracer.dtype, jnp.integer):
        # A parameter that may be a number or a keyword can be compared with that keyword.
        return
    candidates = candidates or [name for name in columns if name in codings]
    subject = " or ".join(f"column {name!r}" for name in candidates) or "an integer"
    if not any(name in codings for name in candidates):
        raise TypeError(f"The model compares {subject}, which holds numbers, with {label!r}.")
    raise TypeError(
        f"The model compares {subject} with {label!r}, but labels reach it as codes from 0, in the "
        "order of data.categories. Compare with the code, or add a boolean column to the table."
    )
