"""Category codes can index and be compared. Arithmetic and comparisons with labels raise errors."""

import copy
import operator
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import laplace_jax as lj

Y = np.random.default_rng(0).normal(size=12)
TABLE = {
    "g": np.repeat(list("abcd"), 3),
    "arm": ["placebo", "drug"] * 6,
    "previous_arm": ["drug", "drug", "placebo"] * 4,
    "site": np.repeat(["north", "south"], 6),
    "dose": ["10", "200", ".", "50"] * 3,
    "level": pd.Series([10, 20, 30] * 4, dtype="category"),
    "y": Y,
}
DATA = lj.group(TABLE, "g", ["site"])
IS_PLACEBO = np.array(TABLE["arm"]) == "placebo"
EFFECTS = np.array([0.0, 0.7])


def make_model(mean):
    return lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], mean(p, row) + b), lambda b, *_: norm.logpdf(b), 0.0
    )


def trace_marginal(model, data=DATA, is_argument=False):
    """Trace without compiling, with the data as a traced argument or as a constant."""
    if is_argument:
        return jax.eval_shape(lambda data: lj.marginal(model, EFFECTS, data).total, data)
    return jax.eval_shape(lambda: lj.marginal(model, EFFECTS, data).total)


def compute_exact_total(means):
    return stats.multivariate_normal.logpdf((Y - means).reshape(4, 3), cov=np.eye(3) + 1).sum()


def wrap_in_scan(function):
    return lambda x: lax.scan(lambda _, x: (None, function(x)), None, x[None])[1][0]


def wrap_in_while_loop(function):
    def call(x):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (1, 1.0 * function(x)), (0, 0.0))[1]

    return call


def wrap_in_loop_carry(function):
    """The argument reaches the function in the loop's second iteration."""

    def call(x):
        return lax.fori_loop(0, 2, lambda _, s: (x, 1.0 * function(s[0])), (0, 0.0))[1]

    return call


CONTEXTS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda function: lambda x: jax.vmap(function)(x[None])[0],
    "cond": lambda function: lambda x: lax.cond(True, function, function, x),
    "scan": wrap_in_scan,
    "carry": wrap_in_loop_carry,
    "while": wrap_in_while_loop,
}


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("context", CONTEXTS)
def test_arithmetic_and_labels_are_rejected_in_nested_functions(context, is_argument):
    wrap = CONTEXTS[context]
    arithmetic = make_model(lambda p, row: wrap(lambda dose: p[1] * dose)(row["dose"]))
    with pytest.raises(TypeError, match=r"column 'dose' as a number.*not a number is '\.'"):
        trace_marginal(arithmetic, is_argument=is_argument)
    label = make_model(lambda p, row: wrap(lambda arm: p[arm] + (arm == "drug"))(row["arm"]))
    with pytest.raises(TypeError, match=r"compares .*column 'arm'.* with 'drug'"):
        trace_marginal(label, is_argument=is_argument)
    index = make_model(lambda p, row: wrap(lambda arm: p[arm] * (arm == 1))(row["arm"]))
    assert trace_marginal(index, is_argument=is_argument).shape == ()


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda p, row: row["arm"] != "drug", "compares column 'arm' with 'drug'"),
        (lambda p, row: row["arm"] in ("drug", "other"), "compares column 'arm' with 'drug'"),
        (lambda p, row: operator.eq("a", row["g"]), "compares column 'g' with 'a'"),
        (lambda p, row: row["y"] == "high", "column 'y', which holds numbers"),
        (lambda p, row: row["arm"], "column 'arm' as a number"),
        (lambda p, row: p[row["level"] - 1], "column 'level' as a number.*categorical"),
        (lambda p, row: jnp.log(row["dose"].astype(float)), "column 'dose' as a number"),
        (lambda p, row: jnp.array([1.0, row["dose"]]) @ p, "column 'dose' as a number"),
        (lambda p, row: jnp.where(row["y"] > 0, row["dose"], 0), "column 'dose' as a number"),
        (lambda p, row: jax.nn.softplus(row["dose"] * 1.0), "column 'dose' as a number"),
        (lambda p, row: row["dose"] > 25, r"column 'dose' with 25.*'\.'"),
        (lambda p, row: row["dose"] > p[0], "column 'dose' with a variable"),
        (lambda p, row: row["level"] == 10, "column 'level' with 10"),
        (lambda p, row: row["level"] > 15.0, "column 'level' with 15"),
        (lambda p, row: jnp.isin(row["level"], np.array([10, 30])), "column 'level' with 10"),
        (lambda p, row: row["arm"] == row["site"], "labels differ"),
    ],
)
@pytest.mark.parametrize("is_argument", [False, True])
def test_misuses_name_the_column(mean, message, is_argument):
    with pytest.raises(TypeError, match=message):
        trace_marginal(make_model(mean), is_argument=is_argument)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["1", "2", "BLQ", "."], "not a number is 'BLQ'"),
        (["2,5", "1,5", "0,5", "3"], "not a number is '2,5'"),
        (["900", "1,200", "3,400", "5"], "not a number is '1,200'"),
        (["0", "1", "1", "0"], "numbers as text"),
    ],
)
def test_a_text_response_is_rejected_with_its_first_entry_that_is_not_numeric(entries, message):
    data = lj.group(TABLE | {"y": entries * 3}, "g")
    predicted = lj.Model.from_predictions(lambda b, p, row: (b, 1.0), lambda *_: 1.0, 0.0)
    for model in (make_model(lambda *_: 0.0), predicted):
        with pytest.raises(TypeError, match=f"column 'y' as a number.*{message}"):
            lj.fit(model, 0.0, data)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda p, row: p[row["arm"]], IS_PLACEBO),
        (lambda p, row: jax.nn.one_hot(row["arm"], 2) @ p, IS_PLACEBO),
        (lambda p, row: lax.switch(row["arm"], [lambda: p[0], lambda: p[1]]), IS_PLACEBO),
        (lambda p, row: p[1] * (row["level"] == 0), TABLE["level"].to_numpy() == 10),
        (
            lambda p, row: p[1] * (row["arm"] == row["previous_arm"]),
            np.equal(TABLE["arm"], TABLE["previous_arm"]),
        ),
    ],
)
def test_indexing_and_comparing_give_the_exact_likelihood(mean, expected):
    total = lj.marginal(make_model(mean), EFFECTS, DATA).total
    assert_allclose(total, compute_exact_total(0.7 * expected))


@pytest.mark.parametrize(
    "mean",
    [
        lambda p, row: jnp.take(p, row["arm"]) + jnp.outer(p, p)[row["arm"], row["site"]],
        lambda p, row: p.at[row["arm"]].add(1.0).sum() + jnp.where(row["arm"], 1.0, 0.0),
        lambda p, row: jnp.array([10.0, 20.0, 30.0])[row["level"]] * p[0],
        lambda p, row: jax.nn.one_hot(row["level"], 3).sum() + (row["g"] == 2),
        lambda p, row: lj.families.Ordinal(0.0, p).log_prob(row["arm"]),
        lambda p, row: (row["dose"] * 2.0, 0.0)[1],
    ],
)
def test_other_unambiguous_uses_are_accepted(mean):
    assert trace_marginal(make_model(mean), is_argument=True).shape == ()


@given(
    st.lists(st.integers(-2, 5), min_size=2, max_size=4, unique=True),
    st.sampled_from([operator.eq, operator.ne, operator.lt, operator.ge]),
    st.integers(-2, 5),
)
def test_a_comparison_with_a_numeric_label_is_correct_or_rejected(labels, compare, value):
    column = pd.Series(np.resize(labels, 12), dtype=pd.CategoricalDtype(labels))
    model = make_model(lambda p, row: compare(row["level"], value))
    data = lj.group({"g": TABLE["g"], "y": Y, "level": column}, "g")
    codes_match_labels = np.array_equal(
        compare(np.arange(len(labels)), value), compare(np.array(labels), value)
    )
    is_code = compare in (operator.eq, operator.ne) and value in range(len(labels))
    if codes_match_labels or (is_code and value not in labels):
        assert trace_marginal(model, data).shape == ()
    else:
        with pytest.raises(TypeError, match="compares column 'level'"):
            trace_marginal(model, data)


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize(
    ("shift", "message"),
    [(lambda site: site == "north", "with 'north'"), (lambda site: 2.0 * site, "as a number")],
)
def test_priors_and_whole_clusters_are_checked(shift, message, is_argument):
    def log_prior(b, p, cluster):
        return norm.logpdf(b, shift(cluster["site"]))

    factored = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], b["g"] + b["arm"]),
        {"g": log_prior, "arm": lambda b, *_: norm.logpdf(b)},
        {"g": 0.0, "arm": 0.0},
    )
    cases = [
        (lj.Model.from_rows(lambda *_: 0.0, log_prior, 0.0), DATA),
        (
            lj.Model(lambda b, p, rows: norm.logpdf(b, shift(rows["site"][0])), 0.0),
            lj.group(TABLE, "g"),
        ),
        (factored, lj.group(TABLE, ["g", "arm"], ["site"])),
        (
            make_model(lambda p, row: shift(row["site"])),
            next(DATA.batches(2, jax.random.key(0))).data,
        ),
    ]
    for model, data in cases:
        with pytest.raises(TypeError, match=f"column 'site'.*{message}"):
            trace_marginal(model, data, is_argument)


def test_delta_is_checked():
    fit = lj.fit(make_model(lambda p, row: p[row["arm"]]), EFFECTS, DATA, lj.Laplace())
    with pytest.raises(TypeError, match="column 'arm' with 'drug'"):
        fit.delta(lambda b, p, row: p[row["arm"]] * (row["arm"] == "drug"), "row")
    with pytest.raises(TypeError, match="column 'dose' as a number"):
        fit.delta(lambda b, p, row: p[0] * row["dose"], "row")
    with pytest.raises(TypeError, match="column 'site' with 'north'"):
        fit.delta(lambda b, p, cluster: b * (cluster["site"] == "north"), "cluster")
    by_row = fit.delta(lambda b, p, row: p[row["arm"]], "row")
    assert_allclose(by_row.stderr, fit.stderr[IS_PLACEBO.astype(int)])


@pytest.mark.parametrize("by", ["g", ["g", "arm"]])
def test_other_cluster_labels_and_other_categories_give_the_same_pytree(by):
    def get_structure(labels, arms):
        table = TABLE | {"g": np.repeat(labels, 3), "site": arms * 6}
        return jax.tree.structure(lj.group(table, by))

    assert get_structure(list("abcd"), ["x", "y"]) == get_structure(list("stuv"), ["no", "yes"])
    assert get_structure(list("1234"), ["x", "y"]) == get_structure(list("5678"), ["x", "y"])


def test_tracing_in_threads_releases_its_monitoring_tools():
    def get_error(label):
        with pytest.raises(TypeError) as caught:
            trace_marginal(make_model(lambda p, row: row["arm"] == label))
        return str(caught.value)

    tools = list(map(sys.monitoring.get_tool, range(6)))
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(get_error, "pqrstuvw"))
    assert all(f"with {label!r}" in error for label, error in zip("pqrstuvw", errors, strict=True))
    assert list(map(sys.monitoring.get_tool, range(6))) == tools
    assert not jax.jit(lambda x: x == "drug")(1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_their_labels(clone):
    data, factored = clone(DATA), clone(lj.group(TABLE, ["g", "arm"]))
    assert_array_equal(data.levels, list("abcd"))
    assert_array_equal(factored.levels["arm"], ["drug", "placebo"])
    assert_array_equal(factored.categories["site"], ["north", "south"])
    model = make_model(lambda p, row: p[row["arm"]])
    assert_allclose(lj.marginal(model, EFFECTS, data).total, compute_exact_total(0.7 * IS_PLACEBO))
    assert "clusters a, b, c, d" in repr(clone(lj.marginal(model, EFFECTS * np.nan, data)))


@pytest.mark.parametrize(
    ("g", "message"),
    [(lambda site: site == "north", "with 'north'"), (lambda site: 2.0 * site, "as a number")],
)
def test_expectation_is_checked(g, message):
    def compute_mean(data):
        model = make_model(lambda *_: 0.0)
        return model.expectation(lambda b, p, cluster: b * g(cluster["site"]), EFFECTS, data)

    for call in (compute_mean, jax.jit(compute_mean)):
        with pytest.raises(TypeError, match=f"column 'site'.*{message}"):
            call(DATA)
