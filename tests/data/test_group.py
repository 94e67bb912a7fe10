"""`group` is invariant to row order and column types, and reports the cause of invalid input."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import laplace_jax as lj
from laplace_jax.data.tiling import plan_tilings
from tests.support.poisson_model import PARAMS, ROWS, compute_expected, log_lik, log_prior, simulate

TABLE = simulate([3, 1, 40, 7])
LAPLACE = compute_expected(TABLE)[0]
DAYS = [datetime.date(2020, 1, day) for day in (1, 5, 9, 20)]
LABELS = {
    "integers": [-5, 2, 10, 2**40],
    "floats": [0.1, 0.5, 2.0, 10.0],
    "text": ["Z", "a 10", "a 2", "é"],
    "dates": DAYS,
    "times": [datetime.datetime(2020, 1, 1, hour) for hour in (1, 5, 9, 20)],
}
LIBRARIES = {"dict": dict, "pandas": pd.DataFrame, "polars": pl.DataFrame}


def make_shuffled_table(labels):
    order = np.random.default_rng(0).permutation(len(TABLE["g"]))
    table = {name: column[order].tolist() for name, column in TABLE.items()}
    return table | {"g": [labels[k] for k in table["g"]]}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("labels", LABELS)
def test_row_order_labels_and_unused_columns_do_not_change_the_result(library, labels):
    unused = {"note": ["ok", None, "x"] * 17, "day": DAYS[:3] * 17, "gap": [1.0, None, np.nan] * 17}
    data = lj.group(LIBRARIES[library](make_shuffled_table(LABELS[labels]) | unused), "g")
    assert_allclose(lj.marginal(ROWS, PARAMS, data).log_value, LAPLACE, rtol=1e-10)
    assert_array_equal(data.levels, np.array(LABELS[labels], data.levels.dtype))
    assert_array_equal(data.sizes, [3, 1, 40, 7])


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(make_shuffled_table("abcd"), index=range(100, 49, -1)).astype(
            {"g": pd.CategoricalDtype(list("dxcba")), "y": "Int32", "x": object}
        ),
        pl.DataFrame(make_shuffled_table("abcd")).cast({"g": pl.Categorical, "y": pl.UInt8}),
        pl.DataFrame(make_shuffled_table("abcd")).cast({"g": pl.Enum(list("dxcba"))}),
        dict(pd.DataFrame(make_shuffled_table("abcd")).items()),
    ],
)
def test_categorical_labels_and_other_column_types(frame):
    data = lj.group(frame, "g")
    assert list(data.levels) == list("abcd")
    assert_allclose(lj.marginal(ROWS, PARAMS, data).log_value, LAPLACE, rtol=1e-10)


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (["low", "high", "mid"], ["high", "low", "mid"]),
        (pl.Series(["low", "high", "mid"], dtype=pl.Categorical), ["high", "low", "mid"]),
        (
            pl.Series(["low", "high", "mid"], dtype=pl.Enum(["low", "mid", "high"])),
            ["low", "mid", "high"],
        ),
        (
            pd.Series(
                ["low", "high", "mid"], dtype=pd.CategoricalDtype(["mid", "no", "low", "high"])
            ),
            ["mid", "no", "low", "high"],
        ),
    ],
)
def test_text_becomes_codes_and_integers_stay_integers(column, levels):
    data = lj.group({"g": [0, 1, 2], "dose": column, "n": np.array([2, 0, 1], np.uint8)}, "g")
    assert list(data.categories["dose"]) == levels
    model = lj.Model.from_rows(
        lambda b, p, row: -((b - p[row["dose"]] - p[row["n"]] * -row["n"]) ** 2),
        lambda *_: 0.0,
        0.0,
    )
    codes = np.array([levels.index(label) for label in ["low", "high", "mid"]])
    assert_allclose(
        lj.marginal(model, np.arange(4.0), data).mode, codes - np.array([4, 0, 1]), atol=1e-12
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("column", "missing_value"), [("x", None), ("x", np.nan), ("y", None)])
def test_a_missing_value_that_the_model_reads(library, column, missing_value):
    table = make_shuffled_table("abcd")
    table[column][12] = missing_value
    data = lj.group(LIBRARIES[library](table), "g")
    jitted = lj.Model.from_rows(jax.jit(log_lik), log_prior, 0.0)
    with pytest.raises(ValueError, match=f"column '{column}'.*row 12 "):
        lj.marginal(jitted, PARAMS, data)


def test_missing_values_fail_their_cluster_under_jit():
    table = make_shuffled_table("abcd")
    table["y"][12] = None
    result = jax.jit(lambda data: lj.marginal(ROWS, PARAMS, data))(lj.group(table, "g"))
    has_missing_value = np.array(list("abcd")) == table["g"][12]
    assert_array_equal(
        result.status, np.where(has_missing_value, lj.Status.MISSING_DATA, lj.Status.OK)
    )
    assert_allclose(result.log_value, np.where(has_missing_value, np.nan, LAPLACE))
    assert np.isnan(result.total)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", None],
        ["a", "b", np.nan],
        np.array(["a", "b", pd.NA], object),
        np.array([1, 2, np.nan]),
        np.array(["2020-01-01", "2020-01-02", "NaT"], "datetime64[D]"),
        np.ma.array([1, 2, 3], mask=[0, 0, 1]),
        pd.Series([1, 2, None], dtype="Int64"),
        pd.Series(["a", "b", None], dtype="category"),
        pl.Series([1.0, 2.0, np.nan]),
    ],
)
def test_a_missing_label(labels):
    with pytest.raises(ValueError, match=r"'g' has no label in row 2"):
        lj.group({"g": labels, "y": [1, 2, 3]}, "g")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"g": [1, 2], "y": [1, 2, 3]}, {}, "'g' has 2 rows but column 'y' has 3"),
        ({"g": [], "y": []}, {}, "no rows"),
        (pd.DataFrame({"g": []}), {}, "no rows"),
        ({"herd": [1]}, {}, r"no column 'g'.*\['herd'\]"),
        ({"g": [1, "a"]}, {}, "cannot be sorted"),
        ({"g": [1], "n": 3}, {}, "'n' is a single value"),
        (
            {"g": list("abab"), "w": [1, 2, 1, 3]},
            {"cluster_columns": ["w"]},
            "'w'.*cluster b.*1 and 3",
        ),
    ],
)
def test_malformed_tables(table, options, message):
    with pytest.raises(ValueError, match=message):
        lj.group(table, "g", **options)


def test_reading_a_date_column_names_the_cause():
    data = lj.group(make_shuffled_table("abcd") | {"x": DAYS[:3] * 17}, "g")
    with pytest.raises(KeyError, match="'x' cannot reach the model: it holds dates"):
        lj.marginal(ROWS, PARAMS, data)


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 7, 10, 65, 900, 9000, 200_000]), st.integers(1, 3000)),
        min_size=1,
        max_size=4,
    )
)
def test_tiling_holds_each_row_once_with_bounded_padding(size_counts):
    sizes = np.concatenate([[size] * max(1, min(n, 200_000 // size)) for size, n in size_counts])
    cluster_of_row = np.repeat(np.arange(len(sizes)), sizes)
    tilings = list(plan_tilings(sizes))
    for members, _, rows, _, owner in tilings:
        owners = members if owner is None else np.take_along_axis(members, owner, axis=1)
        assert (cluster_of_row[rows] == owners[:, None])[
            owners[:, None].repeat(rows.shape[1], 1) >= 0
        ].all()
    unmasked_rows = np.concatenate([tiling.rows[tiling.mask] for tiling in tilings])
    assert_array_equal(np.sort(unmasked_rows), np.arange(sizes.sum()))
    assert len(tilings) <= 3
    assert sum(tiling.rows.size for tiling in tilings) <= 3 * sizes.sum()
