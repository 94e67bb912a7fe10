"""A small table of results, for a terminal, a notebook or a data frame."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

_MAX_ROWS_SHOWN = 60


class Table(Mapping[str, np.ndarray]):
    """A mapping from column names to NumPy arrays. The first column names the rows."""

    def __init__(self, columns: Mapping[str, ArrayLike]) -> None:
        self._columns = {name: np.asarray(values) for name, values in columns.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def to_pandas(self) -> Any:
        return nw.from_dict(self._columns, backend="pandas").to_native()

    def to_polars(self) -> Any:
        plain = {k: v.tolist() if v.dtype == object else v for k, v in self._columns.items()}
        return nw.from_dict(plain, backend="polars").to_native()

    def __repr__(self) -> str:
        rows = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        )

    def _repr_html_(self) -> str:
        def render_row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *rows = self._format_cells()
        body = "".join(render_row("td", row) for row in rows)
        return f"<table><thead>{render_row('th', header)}</thead><tbody>{body}</tbody></table>"

    def _format_cells(self) -> list[list[str]]:
        count, half = len(next(iter(self.values()))), _MAX_ROWS_SHOWN // 2

        def format_row(index: int) -> list[str]:
            (_, labels), *columns = self.items()
            return [str(labels[index]), *(_format_cell(k, column[index]) for k, column in columns)]

        if count <= _MAX_ROWS_SHOWN:
            return [list(self), *map(format_row, range(count))]
        head, tail = map(format_row, range(half)), map(format_row, range(-half, 0))
        return [list(self), *head, ["..."] * len(self), *tail]


def _format_cell(column: str, value: object) -> str:
    if not isinstance(value, np.floating):
        return str(value)
    if np.isnan(value):
        return "-"
    if column == "p":
        return "<1e-16" if value < 1e-16 else f"{value:.3g}"
    is_statistic = column in {"z", "log_likelihood", "aic", "bic", "chi_squared"}
    return f"{value:.2f}" if is_statistic else f"{value:#.5g}"
