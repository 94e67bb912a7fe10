"""Content keys: equal for two jaxpr equations only if their values and derivatives are equal.

JAX wraps a custom derivative rule in a new closure on every trace, so a key holds the jaxpr of the
rule. A rule calls further functions with rules of their own, and the key includes those too.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from laplace_jax.tracing import equations

# The Hessian of a corrected value takes six derivatives.
_MAX_RULE_DEPTH = 6
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


def compute_equation_key(equation: JaxprEqn) -> Hashable:
    return _KeyBuilder().describe_equation(equation)


def compute_type_key(aval: object) -> Hashable:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)


def compute_value_key(value: object) -> Hashable:
    """Compares arrays bit for bit. A value that is a tracer equals no other."""
    if isinstance(value, jax.core.Tracer):
        return object()
    dtype = getattr(value, "dtype", None)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    content = _ArraySnapshot(array) if isinstance(value, np.ndarray) else array.tobytes()
    return dtype, array.shape, content


@dataclasses.dataclass
class _KeyBuilder:
    ancestors: tuple[Hashable, ...] = ()
    """The functions whose rules enclose the equation that is being described."""
    visit_counts: Counter[Hashable] = dataclasses.field(default_factory=Counter)
    max_depth: int = _MAX_RULE_DEPTH

    def describe_equation(self, equation: JaxprEqn) -> Hashable:
        types = tuple(compute_type_key(atom.aval) for atom in equation.invars)
        if equations.has_custom_jvp(equation) or equations.has_custom_vjp(equation):
            params = self._describe_custom_function(equation)
        else:
            params = tuple(
                (name, _Callback(value) if name == "callback" else self._describe_value(value))
                for name, value in sorted(equation.params.items())
            )
        return equation.primitive, equation.ctx, types, params

    def _describe_custom_function(self, equation: JaxprEqn) -> Hashable:
        jaxpr = equations.get_primal_jaxpr(equation)
        primal = _KeyBuilder(max_depth=0)._describe_value(jaxpr)
        if len(self.ancestors) >= self.max_depth:
            return primal
        source = jaxpr.debug_info.func_src_info or ""
        function = source, primal
        # A rule usually calls its own function, and JAX's rules read no user state. A user's rule
        # may instead call another closure with the same source and the same primal.
        visit_count = self.visit_counts[function] if function in self.ancestors else 0
        if visit_count >= (1 if _JAX_DIRECTORY in source else self.max_depth):
            return primal, self.ancestors.index(function)
        self.visit_counts[function] = visit_count + 1
        nested = dataclasses.replace(self, ancestors=(*self.ancestors, function))
        operands = list(enumerate(equation.invars))[equation.params.get("num_consts", 0) :]
        indices = [index for index, atom in operands if equations.has_dtype(atom, jnp.inexact)]
        # Some rules reject a tangent for certain operands. The fallback takes one at a time.
        rule = nested._describe_rule(equation, indices)
        return primal, rule or tuple(nested._describe_rule(equation, [i]) for i in indices)

    def _describe_rule(self, equation: JaxprEqn, indices: list[int]) -> Hashable:
        def differentiate(*operands: jax.Array) -> object:
            def apply(perturbed: dict[int, jax.Array]) -> list[jax.Array]:
                inputs = [perturbed.get(index, x) for index, x in enumerate(operands)]
                results = equations.bind_equation(equation, inputs)
                return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

            primals = {index: operands[index] for index in indices}
            if equations.has_custom_vjp(equation):
                results, pullback = jax.vjp(apply, primals)
                return results, jax.tree.leaves(pullback(results))
            return jax.jvp(apply, (primals,), (jax.tree.map(jnp.copy, primals),))

        try:
            jaxpr = jax.make_jaxpr(differentiate)(*(atom.aval for atom in equation.invars))
        except Exception:
            # The rule may never be needed. If it is, JAX raises this error again there.
            return None
        return self._describe_value(jaxpr)

    def _describe_value(self, value: object) -> Hashable:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self._describe_jaxpr(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._describe_value, value))
        if isinstance(value, np.ndarray | jax.Array):
            return compute_value_key(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return value

    def _describe_jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        variable_ids = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def describe_atom(atom: Var | Literal) -> Hashable:
            if isinstance(atom, Literal):
                return compute_value_key(atom.val)
            return variable_ids.setdefault(atom, len(variable_ids))

        body = tuple(
            (self.describe_equation(eqn), *map(describe_atom, [*eqn.invars, *eqn.outvars]))
            for eqn in jaxpr.eqns
        )
        constants = tuple(map(compute_value_key, jaxpr.consts))
        return body, tuple(map(describe_atom, jaxpr.outvars)), constants


class _ArraySnapshot:
    """A jaxpr aliases its NumPy constants, so it matches no other once one has been modified."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._bytes = array, array.tobytes()

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ArraySnapshot) and (
            self._bytes == other._bytes == self._array.tobytes() == other._array.tobytes()
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """A host callback reads its closure when it runs, so closures are compared at each lookup."""

    function: Callable[..., object]

    def __hash__(self) -> int:
        return hash(type(self.function))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Callback) and _are_equivalent(self.function, other.function)
        except (RecursionError, ValueError):
            # A closure that contains itself, or an empty cell.
            return False


def _are_equivalent(first: object, second: object) -> bool:
    """Whether they are one object, or equal immutable values, or closures over such values."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, str | int | float | MethodType | type(jax.tree.structure(0))):
        return first == second
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_equivalent, first, second))
    contents = _get_closure_contents(first)
    return contents is not None and _are_equivalent(contents, _get_closure_contents(second))


def _get_closure_contents(value: object) -> tuple[object, ...] | None:
    if isinstance(value, FunctionType):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        if value.__code__.co_filename.startswith(_JAX_DIRECTORY):
            # JAX keeps the static arguments of a callback in a dictionary that it never modifies.
            cells = tuple(tuple(x.items()) if isinstance(x, dict) else x for x in cells)
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, value.__globals__, defaults, cells
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return None
