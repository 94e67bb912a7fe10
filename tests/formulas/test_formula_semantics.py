"""Formulas beyond `model.matrix`: random terms, errors, limits, new data and copies."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import laplace_jax as lj
from laplace_jax.formulas.builder import build_formula_model
from laplace_jax.formulas.parser import MAX_DEPTH

RNG = np.random.default_rng(0)
NAMES = [f"x{index}" for index in range(20)]
TABLE = {name: RNG.normal(size=60) for name in [*NAMES, "x", "y"]} | {
    "g": np.arange(60) % 10,
    "a": ["p", "q", "r"] * 20,
    "b": ["u", "v"] * 30,
    "k": np.arange(60) // 20 * 5,
}


def prepare_formula(terms, table=TABLE, family="gaussian"):
    return build_formula_model(f"y ~ {terms}", table, family, None, False, None, None)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("((0 + x) | g)", {"g": ["x"]}),
        ("((x - 1) || g)", {"g": ["x"]}),
        ("(1 | a %in% g)", {"a:g": ["(Intercept)"]}),
        ("(0 + x %in% b | g)", {"g": ["x:bu", "x:bv"]}),
        ("(a:b | g)", {"g": ["(Intercept)", "ap:bu", "aq:bu", "ar:bu", "ap:bv", "aq:bv"]}),
    ],
)
def test_the_algebra_inside_random_terms(terms, expected):
    random = prepare_formula(terms).spec.random
    assert {term.name: term.predictor.design.names for term in random} == expected


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("relevel(factor(a), ref = 'qq')", r"one of the labels \['p', 'q', 'r'\]"),
        ("relevel(factor(k), ref = 5)", "a position from 1 to 3"),
        ("relevel(k, ref = 5)", "put it in quotes"),
        ("I(log(x) > 0)", "must be TRUE or FALSE, but is not in row"),
        ("I(!sqrt(x) == 1 | x > 9)", "must be TRUE or FALSE"),
        ("ifelse(log(x) > 0, 1, 0)", "must be finite, but is nan"),
        ("factor(sqrt(x))", "must be among its levels"),
        ("I(x0 - mean(log(x)))", r"log\(x\) is NaN in row"),
        ("scale(log(k))", "infinite in row 0"),
        ("I(a == 'p ')", "differ only in spaces"),
        ("I(0 < x < 1)", "unexpected '<' after"),
        ("I(x > 0 || x < 1)", "For columns, use |"),
        ("I(x:x0)", r"For a product, use \*"),
        ("x - offset(x0)", "cannot be removed"),
        ("offset(poly(x, 1))", "not a matrix"),
        ("x - (1 | a)", "cannot be removed"),
        ("x - missing", "no column 'missing'"),
        ("(x + x0)^1.5", "positive integer"),
        ("poly(x, 1e9, raw = TRUE)", "degree from 1 to 100"),
        ("I(x %in% 1:1e12)", "less than 100,000 apart"),
        ("(" * 2000 + "x" + ")" * 2000, "limit of 100 levels"),
        ("abs(" * 2000 + "x" + ")" * 2000, "limit of 100 levels"),
        ("-" * 2000 + "x", "limit of 100 levels"),
        (f"I({'^'.join('x' * 2000)})", "limit of 100 levels"),
        ("*".join(NAMES), "limit of 10,000 terms"),
        (f"({'+'.join(NAMES)})^20", "limit of 10,000 terms"),
        (":".join([f"({'*'.join(NAMES[:11])})"] * 2), "limit of 2,000,000 products"),
        ("*".join(NAMES[:11]), "limit of 2,000 parameters"),
        ("*".join(NAMES[:10]), "exactly"),
        (":".join(f"factor({name})" for name in NAMES), "limit of 100,000 columns"),
        ("(poly(x, 70, raw = TRUE) | a)", "2,557 covariance parameters"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_formulas_are_rejected(terms, message):
    with pytest.raises(ValueError, match=message):
        prepare_formula(f"{terms} + (1 | g)")


def test_a_reference_level_holds_wherever_the_call_is_repeated():
    prepared = prepare_formula("x:I(relevel(a, 3) == 'p') + relevel(a, 3) + (1 | g)")
    assert prepared.spec.fixed.design.names[1:3] == ["relevel(a, 3)p", "relevel(a, 3)q"]


def test_large_formulas_within_the_limits():
    names = prepare_formula("(x0 + x1 + x2)^1e9 + (1 | g)").spec.fixed.design.names
    assert names[4:] == ["x0:x1", "x0:x2", "x1:x2", "x0:x1:x2"]
    prepared = prepare_formula(f"I({' + '.join('x' * 2000)}) + (1 | g)")
    assert_allclose(prepared.columns[prepared.spec.fixed.design.keys[1]], 2000 * TABLE["x"])


def test_a_factor_past_the_parameter_limit_builds_no_matrix():
    rows = np.arange(20_000)
    table = {"y": np.sin(rows), "g": rows % 7, "id": rows % 2500}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"factor\(id\) adds 2,499 columns.*2,000 parameters"):
            prepare_formula("factor(id) + (1 | g)", table)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50 * 8 * len(rows)


def test_combinations_that_never_occur_do_not_count_as_parameters():
    rows = np.arange(600)
    table = {"y": np.sin(rows), "g": rows % 7, "school": rows // 12, "room": rows // 6}
    prepared = prepare_formula("factor(school)/factor(room) + (1 | g)", table)
    assert len(prepared.spec.fixed.design.names) == 100
    assert len(prepared.dropped_columns) == 50 * 100 - 100


def test_a_column_named_like_a_constant_is_required_in_new_data():
    structure = prepare_formula("I(x * T) + (1 | g)", TABLE | {"T": TABLE["x0"]}).spec
    with pytest.raises(ValueError, match="no column 'T'"):
        structure.read_table({"x": [1.0], "g": [1]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_prepared_formula_can_be_copied(duplicate):
    nested = "abs(" * (MAX_DEPTH - 1) + "x" + ")" * (MAX_DEPTH - 1)
    terms = f"poly(x, 2) * relevel(factor(a), 2) + scale(x0) + {nested} + offset(x1) + (x | g/b)"
    original = prepare_formula(terms)
    new_rows = {name: values[:1] for name, values in TABLE.items()}
    _, columns, levels = duplicate(original).spec.read_table(new_rows)
    assert len(columns) == 12
    for key, values in columns.items():
        assert_allclose(values, original.columns[key][:1])
    assert levels == {"g": [0], "g:b": [0]}


@pytest.mark.parametrize(("family", "shape"), [("gaussian", (2,)), ("ordinal", (2, 3))])
def test_new_rows_that_are_all_incomplete_predict_nan(family, shape):
    fit = lj.glmm("k ~ x + (1 | g)", TABLE, family, method=lj.Laplace())
    for new_rows in [{"x": [None, None], "g": [1, 2]}, {"x": [np.nan, 1], "g": [1, None]}]:
        for values in [fit.predict(new_rows), *fit.predict(new_rows, stderr=True)]:
            assert_array_equal(values, np.full(shape, np.nan), strict=True)
        assert fit.predict(new_rows, scale="link").shape == (2,)
