"""A primitive with its parameters and its content key."""

from collections.abc import Callable, Hashable, Set
from functools import cached_property, lru_cache
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike

from laplace_jax.tracing import equations
from laplace_jax.tracing.keys import compute_equation_key


class Operation:
    """A jaxpr equation as a function of its operands."""

    def __init__(self, equation: JaxprEqn) -> None:
        self.equation = equation
        self.primitive = equation.primitive
        self.name = equation.primitive.name
        self.params = equation.params
        self.has_effects = bool(equation.effects)
        self.operand_types = list(map(equations.get_type, equation.invars))
        self.result_types = list(map(equations.get_type, equation.outvars))

    def __call__(self, *operands: ArrayLike) -> list[jax.Array]:
        return equations.bind_equation(self.equation, operands)

    def uses_primitive(self, names: Set[str]) -> bool:
        """Whether this primitive, or any nested inside it, has one of these names."""
        return not names.isdisjoint(self._primitive_names)

    @cached_property
    def _primitive_names(self) -> frozenset[str]:
        return frozenset(
            "custom_vjp_call" if equations.has_custom_vjp(equation) else equation.primitive.name
            for equation in equations.iterate_equations(self.equation)
        )

    @cached_property
    def key(self) -> Hashable:
        """Equal for operations with the same values and the same derivatives."""
        return compute_equation_key(self.equation)

    def is_call_to(self, function: Callable[..., jax.Array]) -> bool:
        """Whether this is that `custom_jvp` function of JAX. A user's can have the same name."""
        if not equations.has_custom_jvp(self.equation):
            return False
        types = tuple(self.operand_types)
        return self.key == _compute_call_key(function, types, self.primitive, self.equation.ctx)


@lru_cache(maxsize=64)
def _compute_call_key(
    function: Callable[..., jax.Array],
    types: tuple[object, ...],
    primitive: Primitive,
    context: Any,
) -> Hashable:
    with context.manager:
        jaxpr = jax.make_jaxpr(function)(*types)
    nested = (x for equation in jaxpr.eqns for x in equations.iterate_equations(equation))
    return next((compute_equation_key(x) for x in nested if x.primitive is primitive), None)
