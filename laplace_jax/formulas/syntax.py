"""Split a formula into its response, fixed terms, offsets and random terms."""

from typing import NamedTuple

from laplace_jax.formulas.parser import Expression, Variable, parse_expression, tokenize_formula
from laplace_jax.formulas.terms import Term, expand_terms, is_random_term


class BarTerm(NamedTuple):
    """Effects that share a covariance matrix, with one draw for each level of `factor`."""

    terms: tuple[Term, ...]
    factor: Term


class FormulaTerms(NamedTuple):
    terms: tuple[Term, ...]
    offsets: tuple[Variable, ...]
    bars: tuple[BarTerm, ...]
    variables: tuple[Variable, ...]
    """Those of R's model frame, which include the variables of removed terms."""


def parse_formula(formula: str) -> tuple[Variable | None, FormulaTerms]:
    if not isinstance(formula, str):
        type_name = type(formula).__name__
        raise TypeError(f'A formula is text such as "y ~ x + (1 | g)", not a {type_name}.')
    tokens = tokenize_formula(formula)
    tildes = [index for index, token in enumerate(tokens) if token.kind == "~"]
    if len(tildes) != 1:
        raise ValueError(f'A formula needs one ~, as in "y ~ x + (1 | g)", but got {formula!r}.')
    left, right = tokens[: tildes[0]], tokens[tildes[0] + 1 :]
    response = parse_expression(left) if left else None
    return response, _split_terms(parse_expression(right), response)


def _split_terms(expression: Expression, response: Variable | None = None) -> FormulaTerms:
    terms, nodes = expand_terms(expression, response)
    special = {node: None for node in nodes if node.function == "offset" or is_random_term(node)}
    if any(len(term) > 1 and any(node in special for node in term) for term in terms):
        raise ValueError(
            f"In {expression.text!r}, a random term or an offset is part of an interaction. "
            "Join it to the rest with +."
        )
    variables = [node for node in nodes if node not in special]
    offsets, bars, present = [], list[BarTerm](), set(terms)
    for node in special:
        # R would keep it in spite of the minus sign.
        if (node,) not in present:
            raise ValueError(f"{node.text} cannot be removed from a formula. Join it with +.")
        if is_random_term(node):
            new_bars, bar_variables = _expand_random_term(node)
            bars += new_bars
            variables += bar_variables
        else:
            offsets.append(node)
    fixed = tuple(term for term in terms if not (term and term[0] in special))
    variables = list(dict.fromkeys(variables + offsets))
    return FormulaTerms(fixed, tuple(offsets), tuple(dict.fromkeys(bars)), tuple(variables))


def _expand_random_term(random_term: Expression) -> tuple[list[BarTerm], tuple[Variable, ...]]:
    """The bars that a term such as (x || a/b) expands to, and their variables."""
    (chain,) = random_term.operands
    if len(chain.operands) == 2:
        effects, groups = map(_split_terms, chain.operands)
        factors = [term for term in groups.terms if term]
        is_nested = effects.bars or effects.offsets or groups.bars or groups.offsets
        if effects.terms and factors and not is_nested:
            is_uncorrelated = chain.labels == ("||",)
            sets = [(term,) for term in effects.terms] if is_uncorrelated else [effects.terms]
            bars = [BarTerm(terms, factor) for factor in factors for terms in sets]
            return bars, effects.variables + groups.variables
    raise ValueError(
        f"The random term {random_term.text} needs effects before the bar and grouping columns "
        "after it, with no offset or other random term inside."
    )
