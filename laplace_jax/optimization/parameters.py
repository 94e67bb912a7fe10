"""A pytree of marked parameters, as one vector of named, unconstrained coordinates."""

import sys
from dataclasses import dataclass
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array, PyTree, UserFunction
from laplace_jax.optimization.markers import MAX_FISHER_Z, Covariance, Elementwise, Fixed, LogOdds
from laplace_jax.tracing.device import copy_arrays
from laplace_jax.tracing.latents import is_numeric


class Parameters:
    """Each unconstrained coordinate has one *entry*: a named number on the natural scale."""

    def __init__(self, marked: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(_fix_module_integers(marked))
        self._markers = [_as_marker(leaf) for _, leaf in leaves]
        self.names: list[str] = []
        self.blocks: list[tuple[str, Elementwise | Covariance, slice]] = []
        for (path, _), marker in zip(leaves, self._markers, strict=True):
            if isinstance(marker, Fixed):
                continue
            name, first = format_name(path, "params"), len(self.names)
            if not np.isfinite(marker.start).all():
                raise ValueError(f"The start of {name} must be finite, not {marker.start}.")
            indices = [index for index, _ in marker.list_entries()]
            self.names += marker.names or [format_name(path, "params", i) for i in indices]
            self.blocks.append((name, marker, slice(first, len(self.names))))
        if not self.names:
            raise ValueError("No parameter is free. To evaluate the likelihood, use marginal().")
        markers = [marker for _, marker, _ in self.blocks]
        self.start = np.concatenate([marker.unconstrain() for marker in markers])
        self.coordinate_bijectors = [b for m in markers for b in m.list_coordinate_bijectors()]
        entries = [(marker, *entry) for marker in markers for entry in marker.list_entries()]
        owners, indices, self.entry_bijectors = map(list, zip(*entries, strict=True))
        self.is_constrained = np.array([b.is_bounded for b in self.coordinate_bijectors])
        self.is_in_covariance = np.array([isinstance(marker, Covariance) for marker in owners])
        self.is_correlation = self.is_in_covariance & [len(set(index)) > 1 for index in indices]
        self._is_factorised = self.is_correlation & [type(m) is Covariance for m in owners]
        self.is_log_odds = np.array([isinstance(marker, LogOdds) for marker in owners])
        self.is_integrated = np.array([_is_integrated(marker) for marker in owners])
        self.correlated_blocks = [
            (marker, block)
            for _, marker, block in self.blocks
            if isinstance(marker, Covariance) and self.is_correlation[block].any()
        ]

    def __len__(self) -> int:
        return len(self.names)

    def estimate_condition_number(self, x: np.ndarray) -> float:
        """Of the most nearly singular correlation matrix that the model has to factorise."""
        return np.cosh(min(np.abs(x[self._is_factorised]).max(initial=0), MAX_FISHER_Z)) ** 2

    def exclude_integrated(self) -> "Parameters":
        """The parameters that are not integrated out. `constrain` takes the others as a vector."""
        leaves = [Fixed(_Placeholder(m.start)) if _is_integrated(m) else m for m in self._markers]
        return Parameters(jax.tree.unflatten(self._structure, leaves))

    def constrain(self, x: PyTree, integrated: Array | None = None) -> PyTree:
        """The pytree that the model receives."""
        values = [marker.constrain(x[block]) for _, marker, block in self.blocks]
        offset = 0

        def convert_fixed(leaf: object) -> object:
            nonlocal offset
            if isinstance(leaf, _Placeholder) and integrated is not None:
                first, offset = offset, offset + leaf.start.size
                return integrated[first:offset].reshape(leaf.start.shape)
            return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) and is_numeric(leaf) else leaf

        return self._unflatten(values, convert_fixed)

    def compute_entries(self, x: jax.Array) -> jax.Array:
        parts = [m.extract_entries(m.constrain(x[block])) for _, m, block in self.blocks]
        return jnp.concatenate(parts)

    def push_forward(self, x: np.ndarray, tangents: np.ndarray) -> list[np.ndarray]:
        """On the host: the entries, and their derivatives along each column of `tangents`."""
        parts = [marker.push_forward(x[block], tangents[block]) for _, marker, block in self.blocks]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def build_tree(self, entries: np.ndarray, errors: bool = False) -> PyTree:
        """`entries` in the shape of the parameters. As `errors`, fixed parameters are zero."""
        values = [m.assemble_entries(entries[block], errors) for _, m, block in self.blocks]
        return self._unflatten(
            values, lambda x: np.zeros(np.shape(x))[()] if errors and is_numeric(x) else x
        )

    def get_index(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"There is no estimated parameter {name!r}. They are {self.names}.")
        return self.names.index(name)

    def _unflatten(self, estimated: list[PyTree], convert_fixed: UserFunction) -> PyTree:
        values = iter(estimated)
        leaves = [
            jax.tree.map(convert_fixed, marker.value) if isinstance(marker, Fixed) else next(values)
            for marker in self._markers
        ]
        return jax.tree.unflatten(self._structure, leaves)


@dataclass(frozen=True)
class _Placeholder:
    """Replaces an integrated parameter, which is unconstrained and is passed with the latents."""

    start: np.ndarray


def _is_integrated(marker: object) -> TypeGuard[Elementwise]:
    return isinstance(marker, Elementwise) and marker.integrated


def format_name(path: jax.tree_util.KeyPath, default: str, index: tuple[int, ...] = ()) -> str:
    """The name of the leaf at `path`, or of its entry at `index`."""
    name = jax.tree_util.keystr(path, simple=True, separator=".") or default
    return f"{name}[{','.join(map(str, index))}]" if index else name


def _fix_module_integers(marked: object) -> object:
    """Integers in an equinox module are sizes and indices, whereas elsewhere they are starts."""
    if (equinox := sys.modules.get("equinox")) is None:
        return marked

    def is_module(node: object) -> bool:
        return isinstance(node, equinox.Module)

    def fix_integer(leaf: object) -> object:
        is_real = isinstance(leaf, float) or equinox.is_inexact_array(leaf)
        return Fixed(leaf) if is_numeric(leaf) and not is_real else leaf

    return jax.tree.map(
        lambda node: jax.tree.map(fix_integer, node) if is_module(node) else node,
        marked,
        is_leaf=is_module,
    )


def _as_marker(leaf: object) -> Elementwise | Covariance | Fixed:
    if isinstance(leaf, Fixed):
        return Fixed(copy_arrays(leaf.value))
    if isinstance(leaf, Elementwise | Covariance):
        return leaf
    if is_numeric(leaf) and not isinstance(leaf, bool):
        return Elementwise(np.asarray(leaf, float))
    if isinstance(leaf, str | bool) or callable(leaf):
        return Fixed(leaf)
    raise TypeError(
        f"A parameter must be a number, an array or a marker, not a {type(leaf).__name__}. "
        "The order of the arguments is model, params, data."
    )
