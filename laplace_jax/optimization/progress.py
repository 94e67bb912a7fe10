"""A one-line progress display for long fits, in a terminal or notebook only."""

import sys
import time

_DELAY_SECONDS, _REFRESH_SECONDS = 3.0, 0.25


class Progress:
    """Counts evaluations, and shows them while it is entered as a context."""

    def __init__(self, is_enabled: bool | None) -> None:
        is_interactive = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._is_enabled = is_interactive if is_enabled is None else is_enabled
        self._delay = 0 if is_enabled else _DELAY_SECONDS
        self._next_refresh, self._width, self.evaluation_count = float("inf"), 0, 0

    def __enter__(self) -> "Progress":
        if self._is_enabled:
            self._next_refresh = time.monotonic() + self._delay
        return self

    def __exit__(self, *_: object) -> None:
        self._next_refresh = float("inf")
        if self._width:
            print("\r" + " " * self._width, end="\r", file=sys.stderr, flush=True)

    def report_evaluation(self, value: float, method: object) -> None:
        self.evaluation_count += 1
        if time.monotonic() >= self._next_refresh:
            line = f"evaluation {self.evaluation_count}: {value:.4f} by {method}"
            self._width = max(self._width, len(line))
            print("\r" + line.ljust(self._width), end="", file=sys.stderr, flush=True)
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
