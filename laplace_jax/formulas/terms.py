"""R's algebra of terms: expand the operators of a formula into products of its variables."""

from functools import reduce
from operator import or_

from laplace_jax.formulas.parser import Expression, Variable

MAX_TERMS = 10_000
MAX_PRODUCTS = 2_000_000

type Term = tuple[Variable, ...]
"""A product of variables. The empty one is the intercept."""

type _TermSet = dict[int, None]
"""An ordered set of terms, each a bit mask with one bit for each of its variables."""


def format_term(term: Term) -> str:
    return ":".join(part.text for part in term)


def is_random_term(expression: Expression) -> bool:
    return expression.kind == "parentheses" and _is_bar(expression.operands[0])


def _is_bar(expression: Expression) -> bool:
    return expression.kind == "chain" and expression.labels[0] in ("|", "||")


def expand_terms(node: Expression, response: Variable | None) -> tuple[list[Term], Term]:
    """As R's `terms`: the terms by degree, and all variables, even those of removed terms.

    Variables are in order of appearance. Each random term and offset is treated as one.
    """
    expander = _Expander({} if response is None else {response: 1})
    masks = sorted(expander.expand_node(node, is_removed=False), key=int.bit_count)
    variables = tuple(expander.masks)

    def list_variables(mask: int) -> Term:
        indices = []
        while mask:
            indices.append(mask.bit_length() - 1)
            mask ^= 1 << indices[-1]
        return tuple(variables[index] for index in reversed(indices))

    return list(map(list_variables, [0] * expander.has_intercept + masks)), variables


class _Expander:
    """The intercept is not a term of the algebra: each 0 or 1 sets a flag, and the last decides."""

    def __init__(self, masks: dict[Variable, int]) -> None:
        self.masks = masks
        self.has_intercept = True
        self.product_count = 0

    def expand_node(self, node: Expression, is_removed: bool) -> _TermSet:
        if node.kind in ("name", "call") or is_random_term(node):
            if node.text == ".":
                raise ValueError("The . for all other columns is not supported. Name the columns.")
            _check_term_count(len(self.masks))
            return {self.masks.setdefault(node, 1 << len(self.masks)): None}
        if node.kind == "number" and float(node.value) in (0, 1):
            self.has_intercept = bool(float(node.value)) != is_removed
            return {}
        if node.kind == "parentheses" or (node.kind, node.value) == ("unary", "+"):
            return self.expand_node(node.operands[0], is_removed)
        if (node.kind, node.value) == ("unary", "-"):
            self.expand_node(node.operands[0], not is_removed)
            return {}
        if _is_bar(node):
            raise ValueError("A random term needs parentheses of its own, as in y ~ x + (1 | g).")
        if node.kind != "chain" or node.labels[0] not in ("+", "-", "*", "/", ":", "^", "%in%"):
            raise ValueError(
                f"{node.text} has no meaning among the terms of a formula. Arithmetic and "
                "comparisons go inside I()."
            )
        terms = self.expand_node(node.operands[0], is_removed)
        for operator, operand in zip(node.labels, node.operands[1:], strict=True):
            if operator == "^":
                terms = self.raise_to_power(terms, operand)
            else:
                right = self.expand_node(operand, is_removed != (operator == "-"))
                terms = self.combine_terms(operator, terms, right)
            _check_term_count(len(terms))
        return terms

    def combine_terms(self, operator: str, left: _TermSet, right: _TermSet) -> _TermSet:
        """May update `left` in place, so that a long sum takes linear time."""
        if operator == "+":
            left |= right
        elif operator == "-":
            for term in right:
                left.pop(term, None)
        elif operator == ":":
            return self.multiply_terms(left, right)
        elif operator == "%in%":
            return self.multiply_terms(left, {reduce(or_, right, 0): None})
        # In R, 1 * a and 1 / a have no terms.
        elif left and operator == "*":
            left |= right | self.multiply_terms(left, right)
        elif left:
            left |= self.multiply_terms({reduce(or_, left): None}, right)
        return left

    def multiply_terms(self, left: _TermSet, right: _TermSet) -> _TermSet:
        self.product_count += len(left) * len(right)
        if self.product_count > MAX_PRODUCTS:
            raise ValueError(
                f"Expanding the formula takes more than the limit of {MAX_PRODUCTS:,} products of "
                "two terms. Use fewer interactions."
            )
        products: _TermSet = {}
        for first in left:
            products |= dict.fromkeys([first | second for second in right])
            _check_term_count(len(products))
        return products

    def raise_to_power(self, base: _TermSet, exponent: Expression) -> _TermSet:
        power = float(exponent.value) if exponent.kind == "number" else 0.0
        if power < 1 or not power.is_integer():
            raise ValueError(
                f"The power of terms must be a positive integer, not {exponent.text}. Arithmetic "
                "goes inside I()."
            )
        terms = base
        for _ in range(int(power) - 1):
            previous, terms = terms, self.multiply_terms(base, terms)
            if list(terms) == list(previous):
                break
        return terms


def _check_term_count(count: int) -> None:
    if count > MAX_TERMS:
        raise ValueError(
            f"The formula expands past the limit of {MAX_TERMS:,} terms. Use fewer interactions."
        )
