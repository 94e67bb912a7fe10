"""The design matrices, factors and responses that a formula builds from a table."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit

import laplace_jax as lj
from laplace_jax.formulas.builder import build_formula_model
from laplace_jax.formulas.collinearity import solve_least_squares
from tests.support.reference_models import ROOT

R_REFERENCES = json.loads((ROOT / "tests/formulas/glmm_references.json").read_text())
SMALL = R_REFERENCES["small"] | {"y": [3, 0, 4, 1, 5, 9, 2, 6, 5, 0, 5, 8], "g": list("ABCD") * 3}


def prepare_formula(formula, table=SMALL, family="gaussian", **options):
    defaults = {"link": None, "reml": False, "zero_inflation": None, "weights": None}
    return build_formula_model(formula, table, family, **defaults | options)


def evaluate_design_matrix(linear, columns, size):
    """The design matrix, from the model's linear predictor at each unit vector."""
    units = np.eye(len(linear.design.columns))
    return np.transpose([linear.evaluate_row(unit, columns) + np.zeros(size) for unit in units])


def get_names_and_matrix(prepared):
    fixed = prepared.spec.fixed
    return fixed.design.names, evaluate_design_matrix(
        fixed, prepared.columns, len(prepared.kept_rows)
    )


@pytest.mark.parametrize("library", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("case", R_REFERENCES["designs"], ids=lambda case: case["terms"])
def test_names_order_and_values_are_those_of_r(case, library):
    prepared = prepare_formula(f"y ~ {case['terms']} + (1 | g)", library(SMALL))
    names, x = get_names_and_matrix(prepared)
    assert names == case["names"]
    assert_allclose(x, case["matrix"], atol=1e-10)
    # New data is treated as the fitted table was, even if it is one row.
    _, columns, _ = prepared.spec.read_table({name: x[-1:] for name, x in SMALL.items()})
    assert_allclose(
        evaluate_design_matrix(prepared.spec.fixed, columns, 1),
        case["matrix"][-1:],
        atol=1e-10,
    )


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x | g)", [("g", "(Intercept) x")]),
        ("(0 + x | g) - 1", [("g", "x")]),
        ("(x - 1 | g) + ((1 | g))", [("g", "x"), ("g.1", "(Intercept)")]),
        ("(x + b || g)", [("g", "(Intercept)"), ("g.1", "x"), ("g.2", "bu bv")]),
        ("(1 | a/b)", [("a", "(Intercept)"), ("a:b", "(Intercept)")]),
        ("(1 | a:b) + (0 + x | b:a)", [("a:b", "(Intercept)"), ("a:b.1", "x")]),
        ("(1|g) + (1|factor(k)) + (1|g)", [("g", "(Intercept)"), ("factor(k)", "(Intercept)")]),
    ],
)
def test_random_terms(terms, expected):
    random = prepare_formula(f"y ~ x + {terms}").spec.random
    assert [(term.name, " ".join(term.predictor.design.names)) for term in random] == expected


@given(st.lists(st.tuples(*[st.sampled_from(["a", "a:b", "b:c", "c"])] * 2), max_size=12))
def test_an_interaction_groups_rows_by_both_labels(pairs):
    pairs += [("a:b", "c"), ("a", "b:c")]
    table = dict(zip("uv", zip(*pairs, strict=True), strict=True)) | {"y": range(len(pairs))}
    prepared = prepare_formula("y ~ (1 | u:v)", table, "poisson")
    expected = [sorted(set(pairs)).index(pair) for pair in pairs]
    assert_array_equal(prepared.levels["u:v"], expected)
    new = {"u": [u for u, _ in pairs] + ["new"], "v": [v for _, v in pairs] + ["c"]}
    assert_array_equal(prepared.spec.read_table(new)[2]["u:v"], [*expected, -1])


@given(st.integers(0, 10**6))
def test_a_column_is_kept_if_it_raises_the_rank(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-1, 2, (rng.integers(2, 7), 8)).astype(float)
    ranks = [0] + [np.linalg.matrix_rank(x[:, : j + 1]) for j in range(8)]
    scaled, y = x * 10.0 ** rng.integers(-6, 7, 8), rng.normal(size=len(x))
    kept, _, residuals = solve_least_squares(list(scaled.T), y)
    assert kept == list(np.flatnonzero(np.diff(ranks)))
    assert_allclose(residuals, y - x @ np.linalg.lstsq(x, y)[0], atol=1e-9)


def test_categories_keep_their_order_and_lose_unused_levels():
    order = ["unused", "r", "p", "q"]
    tables = [
        pd.DataFrame(SMALL).astype({"a": pd.CategoricalDtype(order)}),
        pl.DataFrame(SMALL).cast({"a": pl.Enum(order)}),
        SMALL | {"a": pd.Series(pd.Categorical(SMALL["a"], order), index=range(12, 0, -1))},
    ]
    for table in tables:
        names, x = get_names_and_matrix(prepare_formula("y ~ a + (1 | g)", table))
        assert names == ["(Intercept)", "ap", "aq"]
        assert_array_equal(x[:, 1], np.array(SMALL["a"]) == "p")


@pytest.mark.parametrize("library", [dict, pd.DataFrame, pl.DataFrame])
def test_only_missing_values_in_columns_that_are_read_drop_rows(library):
    table = {name: list(values) for name, values in SMALL.items()}
    for row, name in enumerate(["y", "a", "g", "k", "flag"]):
        table[name][2 * row] = None
    prepared = prepare_formula(
        "y ~ a + flag + (1 | g) + (1 | k)", library(table), weights=[1] * 11 + [0]
    )
    assert_array_equal(prepared.kept_rows, [1, 3, 5, 7, 9, 10])
    assert (prepared.incomplete_count, prepared.zero_weight_count) == (5, 1)
    assert list(map(str, prepared.spec.factors["k"].levels)) == ["2", "10"]


def test_long_integer_labels_stay_distinct_beside_a_missing_value():
    table = pl.DataFrame(SMALL | {"g": [None] + [2**60 + k % 2 for k in range(11)]})
    assert list(prepare_formula("y ~ (1 | g)", table).spec.factors["g"].levels) == [
        2**60,
        2**60 + 1,
    ]


def test_dates_label_groups():
    days = pd.to_datetime(["2020-01-02", "2020-01-01"] * 6)
    prepared = prepare_formula("y ~ (1 | day)", pd.DataFrame(SMALL).assign(day=days))
    assert_array_equal(prepared.levels["day"], [1, 0] * 6)
    assert_array_equal(prepared.spec.read_table({"day": days.to_numpy()[:2]})[2]["day"], [1, 0])


def test_labels_and_names_are_never_evaluated():
    labels = ["1/0", "v0[T.1]", r"\g<0>{x}"]
    table = SMALL | {"1/0 | ~": labels * 4, "lambda": SMALL["x"], "v0": SMALL["z.1"]}
    names, _ = get_names_and_matrix(
        prepare_formula("y ~ lambda + I(v0 + lambda) + `1/0 | ~` + (1 | g)", table)
    )
    assert names[1:] == ["lambda", "I(v0 + lambda)", *(f"`1/0 | ~`{x}" for x in labels[:0:-1])]


def test_a_wide_design_gives_the_same_predictor():
    rng = np.random.default_rng(0)
    table = {"f": np.arange(60) % 20, "g": np.arange(60) % 7, "y": rng.normal(size=60)}
    prepared, beta = prepare_formula("y ~ 0 + factor(f) + (1 | g)", table), rng.normal(size=20)
    assert_allclose(prepared.spec.fixed.evaluate_row(beta, prepared.columns), beta[table["f"]])


@pytest.mark.parametrize(
    ("response", "weights", "successes"),
    [
        ("b", None, np.array(SMALL["b"]) == "v"),
        ("flag", None, SMALL["flag"]),
        ("y > 3", None, np.array(SMALL["y"]) > 3),
        ("cbind(y, k*5 - y)", None, SMALL["y"]),
        ("y/(5*k)", 5 * np.array(SMALL["k"]), SMALL["y"]),
    ],
)
def test_binomial_responses(response, weights, successes):
    prepared = prepare_formula(f"{response} ~ (1 | g)", family="binomial", weights=weights)
    assert_array_equal(prepared.columns["(response)"], successes)
    if "k" in response:
        assert_array_equal(prepared.columns["(trials)"], 5 * np.array(SMALL["k"]))


@pytest.mark.parametrize(
    ("formula", "family", "link", "expected"),
    [
        ("flag ~ x", "binomial", "probit", stats.norm.cdf(0.7)),
        ("flag ~ x", "binomial", "cloglog", -np.expm1(-np.exp(0.7))),
        ("y ~ x", "gaussian", "log", np.exp(0.7)),
        ("x/6 ~ 1", "beta", None, expit(0.7)),
        ("a ~ x", "ordinal", None, np.diff(expit(np.array([-np.inf, -1, 2, np.inf]) - 0.7))),
    ],
)
def test_means(formula, family, link, expected):
    table = SMALL | {"a": pd.Series(SMALL["a"], dtype="category")}
    response = prepare_formula(f"{formula} + (1 | g)", table, family, link=link).spec.response
    assert_allclose(response.compute_mean(0.7, None, {"thresholds": np.array([-1.0, 2])}), expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ flg + (1 | g)", {}, "no column 'flg'. Did you mean 'flag'"),
        ("y ~ x", {}, "no random term"),
        ("~ (1 | g)", {}, "needs a response"),
        ("y + (1 | g)", {}, "needs one ~"),
        ("y ~ x + 1 | g", {}, "parentheses of its own"),
        ("y ~ (1 | g", {}, "parentheses do not match"),
        ("y ~ x z.1 + (1 | g)", {}, "Cannot read"),
        ("y ~ (0 | g)", {}, "needs effects"),
        ("y ~ x * (1 | g)", {}, "part of an interaction"),
        ("y ~ . + (1 | g)", {}, "Name the columns"),
        ("y ~ 2 * x + (1 | g)", {}, r"inside I\(\)"),
        ("y ~ ns(x, 3) + (1 | g)", {}, r"ns\(\)"),
        ("y ~ ar1(x | g) + (1 | g)", {}, r"ar1\(\)"),
        ("y ~ I(x %% 2) + (1 | g)", {}, "'%%' is not supported"),
        ("y ~ sqrt(x, y) + (1 | g)", {}, "number of arguments"),
        ("y ~ log(a) + (1 | g)", {}, r"log\(a\): it needs numbers"),
        ("x ~ log(y) + (1 | g)", {}, r"log\(y\) must be finite, but is -inf in row 1 "),
        ("y ~ poly(k, 2) + (1 | g)", {}, "distinct values"),
        ("y ~ mean(x) + (1 | g)", {}, "one value for each row"),
        ("y ~ factor(x > 0) + (1 | g)", {}, "the one level 'TRUE'"),
        ("y ~ (1 | I(x > 0))", {}, "has one level"),
        ("y ~ (1 | a:b:k)", {}, "a level for each row"),
        ("y ~ (x + I(2*x) | g)", {}, r"I\(2 \* x\) for g cannot be estimated"),
        ("I(2*x) ~ x + (1 | g)", {}, "exactly"),
        ("a ~ (1 | g)", {}, "a must hold numbers"),
        ("x ~ (1 | g)", {"family": "poisson"}, "x must hold counts, but is .* in row 0"),
        ("y ~ (1 | g)", {"family": "Gamma"}, "y must hold positive numbers, but is 0.0 in row 1"),
        ("y/9 ~ (1 | g)", {"family": "beta"}, "strictly between"),
        ("y/9 ~ (1 | g)", {"family": "binomial"}, "0 or 1, or proportions"),
        ("a ~ (1 | g)", {"family": "binomial"}, "two levels, not 3"),
        ("cbind(y, k - y) ~ (1 | g)", {"family": "binomial"}, "successes and failures"),
        ("cbind(y, k) ~ (1 | g)", {}, "binomial"),
        ("a ~ (1 | g)", {"family": "ordinal"}, "known order"),
        ("y ~ (1 | g)", {"family": "ordinal", "reml": True}, "not available"),
        ("y ~ (1 | g)", {"family": "tweedie"}, "family must be one of"),
        ("x ~ (1 | g)", {"family": "gamma", "link": "inverse"}, r"\['log'\], not 'inverse'"),
        ("y ~ (1 | g)", {"zero_inflation": True}, "is for counts"),
        ("y ~ (1 | g)", {"family": "poisson", "zero_inflation": "~ (1 | g)"}, "no random term"),
        ("y ~ (1 | g)", {"weights": "z.1"}, "not negative"),
        ("y ~ (1 | g)", {"weights": [1, 2]}, "hold 12 numbers"),
    ],
)
def test_invalid_input_is_reported(formula, options, message):
    with pytest.raises(ValueError, match=message):
        lj.glmm(formula, SMALL, **options)


def test_a_formula_on_a_dict_imports_no_data_frame_library():
    script = """
import sys
from laplace_jax.formulas.builder import build_formula_model
table = {"y": [1, 4, 2, 9], "a": list("uuvv"), "g": list("ABAB")}
build_formula_model("y ~ a + (1 | g)", table, "gaussian", None, False, None, None)
print({"pandas", "polars", "pyarrow"} & set(sys.modules))"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert process.stdout == "set()\n"
