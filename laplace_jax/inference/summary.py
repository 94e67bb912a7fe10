"""The report that `fit.summary()` returns."""

import html
import textwrap
from dataclasses import dataclass

import numpy as np

from laplace_jax.inference.table import Table
from laplace_jax.optimization.markers import Covariance
from laplace_jax.optimization.parameters import Parameters


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and displays as HTML in a notebook."""

    heading: list[str]
    tables: dict[str, Table]
    notes: list[str]

    def __repr__(self) -> str:
        tables = [f"{title}:\n{table}" for title, table in self.tables.items()]
        notes = "\n".join(textwrap.fill(note, 100, break_on_hyphens=False) for note in self.notes)
        return "\n\n".join(["\n".join(self.heading), *tables, notes]).rstrip()

    def _repr_html_(self) -> str:
        def render_lines(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>"

        body = "".join(render_lines([k]) + table._repr_html_() for k, table in self.tables.items())
        return f"<div>{render_lines(self.heading)}{body}{render_lines(self.notes)}</div>"


def build_covariance_tables(parameters: Parameters, entries: np.ndarray) -> dict[str, Table]:
    """Each covariance matrix as standard deviations and correlations."""
    tables = {}
    for name, marker, block in parameters.blocks:
        if type(marker) is Covariance:
            matrix = marker.assemble_entries(entries[block])
            sds, size = np.sqrt(np.diag(matrix)), len(matrix)
            columns = {"effect": np.arange(size), "variance": np.diag(matrix), "sd": sds}
            for j in range(0 if marker.diagonal else size - 1):
                correlations = matrix[:, j] / (sds * sds[j])
                columns[f"corr with {j}"] = np.where(np.arange(size) > j, correlations, np.nan)
            tables[f"Covariance {name}"] = Table(columns)
    return tables
