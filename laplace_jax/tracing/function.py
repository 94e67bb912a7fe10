"""A user's function of the latents, traced once and held as a pytree."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from laplace_jax.aliases import PyTree
from laplace_jax.tracing.concavity import is_concave
from laplace_jax.tracing.degree import compute_degree
from laplace_jax.tracing.latents import Coordinates, LatentSpec
from laplace_jax.tracing.manual_axes import cast_to_varying
from laplace_jax.tracing.program import Program
from laplace_jax.tracing.replay import CUSTOM_VJP, replay_tuned
from laplace_jax.tracing.reverse_mode import replay_by_reverse_mode
from laplace_jax.tracing.rules import call_in_forward_mode
from laplace_jax.tracing.scalars import make_unpacked, pack_scalars

type Offsets = Mapping[int, jax.Array | list[jax.Array]]
"""Values to add to the shared inputs at these indices, flattened or as separate scalars."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """f(latents, data) for one integral or row. Its leaves are all else that f depends on."""

    shared: list[jax.Array]
    """The inputs that are equal for all rows, such as the parameters."""
    constants: list[jax.Array]
    program: Program = field(metadata={"static": True})
    latents: LatentSpec = field(metadata={"static": True})
    shared_jacobian: jax.Array | None = None
    """Of the floats in `shared`, flattened: see `bind_parameters`."""
    output_index: int = field(default=0, metadata={"static": True})
    derivative_order: int = field(default=0, metadata={"static": True})
    """If positive, a call returns the value and its derivatives up to this order, in one vector."""

    def __call__(
        self, x: Coordinates, data: PyTree = None, offsets: Offsets | None = None
    ) -> jax.Array:
        """`data` holds the leaves that `select_inputs` returns."""
        shared = list(self.shared)
        for index, offset in (offsets or {}).items():
            shared[index] = _add_offset(shared[index], offset)
        given = iter(jax.tree.leaves(data))
        data_leaves = [next(given) if is_read else None for is_read in self.read_mask]
        program = self.program.select_output(self.output_index)
        x, others = cast_to_varying((x, shared + data_leaves), self.latents.varying_axes)

        def evaluate(x: Coordinates, others: PyTree, constants: list[jax.Array]) -> jax.Array:
            def compute_value(x: Coordinates) -> jax.Array:
                arguments = [*self.latents.split_leaves(x), *others]
                if self.uses_custom_vjp:
                    arrays = [
                        jnp.zeros((), bool) if a is None else pack_scalars(a) for a in arguments
                    ]
                    result = replay_by_reverse_mode(program, [*arrays, *constants])
                else:
                    (result,) = replay_tuned(program, arguments, constants)
                return jnp.asarray(result, self.latents.dtype)

            if self.derivative_order:
                return _stack_derivatives(compute_value, jnp.asarray(x), self.derivative_order)
            return compute_value(x)

        if self.program.is_reversible:
            return evaluate(x, others, self.constants)
        inputs, structure = jax.tree.flatten((jnp.asarray(x), others, self.constants))
        return call_in_forward_mode(
            lambda *leaves: evaluate(*jax.tree.unflatten(structure, leaves)), inputs
        )

    @property
    def latent_indices(self) -> range:
        """Among the program's arguments."""
        return range(len(self.latents.shapes))

    @property
    def uses_custom_vjp(self) -> bool:
        """Whether the latents pass through a `jax.custom_vjp` function."""
        return self.program.uses_primitive(CUSTOM_VJP, self.latent_indices)

    @property
    def is_quadratic(self) -> bool:
        """Whether it is provably a polynomial of degree two at most in the latents."""
        return compute_degree(self.program.select_output(0), self.latent_indices) <= 2

    @property
    def is_concave(self) -> bool:
        """Whether it is provably concave in the latents. Its constants must be concrete."""
        return is_concave(self.program.select_output(0), self.constants, self.latent_indices)

    @property
    def read_mask(self) -> tuple[bool, ...]:
        """For each leaf of the data, whether the function depends on it."""
        return self.program.argument_is_read[len(self.latents.shapes) + len(self.shared) :]

    def select_inputs(self, data: PyTree) -> list[PyTree]:
        """The leaves of `data` that the function reads."""
        return list(itertools.compress(jax.tree.leaves(data), self.read_mask))

    @property
    def max_array_size(self) -> int:
        """Of the arrays that are not shared between calls."""
        return self.program.get_max_array_size(self._unshared_indices)

    @property
    def work(self) -> float:
        """The same as a measure of time, which counts loops."""
        return self.program.estimate_work(self._unshared_indices)

    @property
    def _unshared_indices(self) -> list[int]:
        count = len(self.program.arguments)
        return [*self.latent_indices, *range(count - len(self.read_mask), count)]


def find_functions(tree: PyTree) -> list[TracedFunction]:
    return list(filter(_is_function, jax.tree.leaves(tree, is_leaf=_is_function)))


def map_functions[Tree](tree: Tree, change: Callable[[TracedFunction], TracedFunction]) -> Tree:
    return jax.tree.map(lambda x: change(x) if _is_function(x) else x, tree, is_leaf=_is_function)


def is_reversible(tree: PyTree) -> bool:
    """Whether every traced function in the pytree has a reverse mode."""
    return all(function.program.is_reversible for function in find_functions(tree))


def _is_function(node: object) -> bool:
    return isinstance(node, TracedFunction)


def _add_offset(value: jax.Array, offset: jax.Array | Sequence[jax.Array]) -> PyTree:
    def add(part: jax.Array, change: jax.Array) -> jax.Array:
        # All offsets are complex if one is.
        return part + (change if jnp.iscomplexobj(value) else change.real).astype(value.dtype)

    if isinstance(offset, Sequence):
        return make_unpacked(list(map(add, value.ravel(), offset)), value.shape)
    return add(value, offset.reshape(value.shape))


def _stack_derivatives(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, order: int
) -> jax.Array:
    """The value, the gradient and so on, flattened and concatenated, from one forward pass."""
    if order == 0:
        return function(x)[None]
    differentiate = jax.jacfwd(
        lambda x: (_stack_derivatives(function, x, order - 1),) * 2, has_aux=True
    )
    jacobian, lower_orders = differentiate(x)
    return jnp.concatenate([lower_orders[:1], jacobian.ravel()])
