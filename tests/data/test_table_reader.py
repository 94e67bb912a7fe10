"""`group`, `glmm` and `predict` read columns and match labels by one rule."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import laplace_jax as lj
from laplace_jax.data import labels as labels_module
from laplace_jax.data.labels import factorise
from laplace_jax.formulas.builder import build_formula_model
from laplace_jax.integrands.rows import extract_rows

TABLE = {"y": [3, 0, 4, 1, 5, 9, 2, 6, 5, 0, 5, 8], "g": list("ABCD") * 3}
DOSES = [10, 20, 40] * 4
LIBRARIES = [dict, pd.DataFrame, pl.DataFrame, pa.table]


def prepare_formula(formula, table, family="gaussian", weights=None):
    return build_formula_model(formula, table, family, None, False, None, weights)


def build_dictionary(indices, values, ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), values, ordered=ordered)


NUMBERS_AS_TEXT = [
    (["10", "20", "."], r"'\.' in row 2 "),
    (["1", "1", "1", "0", "?", "."], r"'\?' in row 4 "),
    (["BLQ"] * 4 + ["0.5", "0.7"], "'BLQ' in row 0 "),
    (["2", "1,5", "0,25"], "'1,5' in row 1 "),
    (["950", "1,200", "12,000.5"], "'1,200' in row 1 "),
    (["1\u202f200", "2 400", "1'300"], "200' in row 0 "),
    (["$5", "(3.5)", "−2"], r"'\$5' in row 0 "),
    (["53", "7", "21"], "numbers as text, such as '53'"),
]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("entries", [entries for entries, _ in NUMBERS_AS_TEXT])
def test_numbers_as_text_are_rejected_in_a_models_arithmetic(library, entries):
    data = lj.group(library(TABLE | {"dose": entries * (12 // len(entries))}), "g")
    model = lj.Model.from_rows(
        lambda b, slope, row: -((row["y"] - slope * row["dose"] - b) ** 2),
        lambda b, *_: -b * b,
        0.0,
    )
    with pytest.raises(TypeError, match="'dose'") as error:
        lj.marginal(model, 1.0, data)
    non_numbers = [entry for entry in entries if not entry.replace(".", "").isdigit()]
    assert not non_numbers or any(repr(entry) in str(error.value) for entry in non_numbers)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("entries", "message"), NUMBERS_AS_TEXT)
def test_numbers_as_text_need_factor(library, entries, message):
    table = library(TABLE | {"dose": entries * (12 // len(entries))})
    for terms in ["dose", "I(dose)", "log(dose)", "I(dose == 10)", "(dose | g)", "offset(dose)"]:
        with pytest.raises(ValueError, match=f"column 'dose' holds.*{message}"):
            prepare_formula(f"y ~ {terms} + (1 | g)", table)
    structure = prepare_formula("y ~ factor(dose) + (1 | dose)", table).spec
    assert structure.fixed.design.names[1:] == [f"factor(dose){x}" for x in sorted({*entries})[1:]]
    assert list(structure.factors["dose"].levels) == sorted({*entries})


@pytest.mark.parametrize(
    "labels", [["18-25", "26-40", "41+"], ["0 mg", "5 mg", "9 mg"], ["1", "few", "many"]]
)
def test_text_with_digits_is_still_a_factor(labels):
    prepared = prepare_formula("y ~ a + (1 | g)", TABLE | {"a": labels * 4})
    assert prepared.spec.fixed.design.names[1:] == [f"a{x}" for x in labels[1:]]


def test_as_numeric_parses_text():
    table = TABLE | {"dose": ["10", "2.5", None, "1e1"] * 3}
    prepared = prepare_formula("y ~ as.numeric(dose) + (1 | g)", table)
    assert_array_equal(prepared.columns["[as.numeric(dose)]"], [10, 2.5, 10] * 3)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "ordinal"])
@pytest.mark.parametrize("convert", [str, int], ids=["text", "mixed"])
def test_an_error_value_in_the_response_is_reported(family, convert):
    y = [convert(k % 2) for k in range(12)]
    y[7] = "#DIV/0!"
    with pytest.raises(ValueError, match=r"'y'.*'#DIV/0!' in row 7 "):
        prepare_formula("y ~ (1 | g)", pd.DataFrame(TABLE | {"y": y}), family)


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_empty_column_is_reported(library):
    table = library(TABLE | {"x": [None] * 12, "u": [1, None] * 6, "v": [None, 1] * 6})
    with pytest.raises(ValueError, match=r"^Column 'x' is empty"):
        prepare_formula("y ~ u + x + (1 | g)", table)
    with pytest.raises(ValueError, match=r"Missing: 6 in u, 6 in v\.$"):
        prepare_formula("y ~ u + v + (1 | g)", table)
    assert len(lj.group(table, "g")) == 4


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", "a "],
        ["a", "b", "\u00a0a"],
        ["a", "b", "\ufeffa"],
        ["a b", "b", "a  b"],
        ["é", "b", "e\u0301"],
        ["0308", "b", "308"],
        ["placebo", "b", "Placebo"],
        ["New York", "b", "NEW YORK"],
        ["placebo", "b", "placebo."],
        ["ab", "b", "ａｂ"],
        ["308", "b", "308.0"],
        [335, 336, "335"],
    ],
)
def test_near_duplicate_labels_are_rejected(labels):
    table = TABLE | {"u": labels * 4}
    message = r"'u'.* in row (0 and .* in row 2|2 and .* in row 0) "
    with pytest.raises(ValueError, match=message):
        lj.group(table, "u")
    for formula in ["y ~ (1 | u)", "y ~ factor(u) + (1 | g)"]:
        with pytest.raises(ValueError, match=message):
            prepare_formula(formula, pd.DataFrame(table))
    assert "u" not in lj.group(table, "g").categories


@pytest.mark.parametrize(
    "labels",
    [
        ["1.1", "1.10", "1.2"] * 4,
        ["AA", "Aa", "aa"] * 4,
        ["aXbc", "axBc", "axbc"] * 4,
        ["a", "a\0", "b", "c"] * 3,
        pd.Categorical(["042", "42", "7"] * 4),
        pd.Categorical(["May", "may", "may."] * 4),
        [0.1 + 0.2, 0.3, 0.4, 0.5] * 3,
        [2**64 + 1, 2**64 + 2, 1] * 4,
        [2**63 + 1, 2**63 + 2, -1] * 4,
        [decimal.Decimal(10**18 + k) for k in range(3)] * 4,
        np.array([2.0**52, 2.0**52 + 1, 1e300] * 4),
    ],
)
def test_labels_that_make_three_groups(labels):
    assert len(lj.group(TABLE | {"g": labels}, "g")) == 3
    assert prepare_formula("y ~ (1 | g)", TABLE | {"g": labels}).spec.factors["g"].level_count == 3


def test_a_blank_group_label_is_missing():
    table = TABLE | {"g": ["A", "B", "", "C"] * 3}
    with pytest.raises(ValueError, match="no label in row 2"):
        lj.group(table, "g")
    assert_array_equal(prepare_formula("y ~ (1 | g)", table).kept_rows % 4, [0, 1, 3] * 3)


DAYS = np.array(["2020-01-01", "2020-01-02", "2020-01-09"], "M8[D]")
DURATIONS = np.array([1, 2, 9], "m8[D]")
DECIMALS = np.array([30.8, 30.9, 31.1])
EQUAL_LABELS = [
    [["0308", "0309", "0310"], [308, 309, 310], [308.0, 309.0, 310.0]],
    [["308", "309", "310"], [308, "309", 310.0], np.array([b"308", b"309", b"310"])],
    [DECIMALS, DECIMALS.astype(np.float32), ["30.80", "30.90", "31.10"]],
    [DECIMALS.astype(np.float32), DECIMALS.astype(np.float32).astype(float)],
    [DURATIONS, DURATIONS.astype("m8[ns]"), DURATIONS.tolist(), list(pd.to_timedelta(DURATIONS))],
    [DAYS, DAYS.astype("M8[ns]"), DAYS.tolist(), DAYS.astype(str), list(pd.to_datetime(DAYS))],
    [
        pd.to_datetime(DAYS, utc=True).tz_convert("Asia/Tokyo"),
        [datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (1, 2, 9)],
    ],
]


def select_rows(labels, rows):
    return [labels[row] for row in rows] if isinstance(labels, list) else labels[rows]


@pytest.mark.parametrize("representations", EQUAL_LABELS)
def test_equal_labels_match_in_new_data(representations):
    for fitted in representations:
        if isinstance(fitted, list) and len(set(map(type, fitted))) > 1:
            continue
        table = TABLE | {"g": select_rows(fitted, [0, 1, 2] * 4)}
        structure = prepare_formula("y ~ factor(g) + (1 | g)", table).spec
        for new in representations:
            _, columns, levels = structure.read_table({"g": select_rows(new, [2, 0])})
            assert_array_equal(levels["g"], [2, 0])
            assert_array_equal(columns["[factor(g)[2]]"], [1, 0])


def test_new_labels_that_are_new_or_near_duplicates():
    table = TABLE | {"g": pd.Categorical(["042", "42", "a"] * 4), "flag": [True, False] * 6}
    structure = prepare_formula("y ~ (1 | g) + (1 | flag)", table).spec
    levels = structure.read_table({"g": ["A", 42, 43], "flag": [1, 0, 2]})[2]
    assert_array_equal([levels["g"], levels["flag"]], [[-1, 1, -1], [1, 0, -1]])
    with pytest.raises(ValueError, match="factor g, the labels ' a' and 'a' differ only in spaces"):
        structure.read_table({"g": [" a"], "flag": [True]})
    structure = prepare_formula("y ~ (1 | g)", TABLE | {"g": ["may", "june"] * 6}).spec
    with pytest.raises(ValueError, match="'May' and 'may' differ only in"):
        structure.read_table({"g": ["May"]})
    assert structure.read_table({"g": pd.Categorical(["May"])})[2]["g"] == [-1]
    structure = prepare_formula("y ~ (1 | g)", TABLE | {"g": ["1.1", "1.10"] * 6}).spec
    assert structure.read_table({"g": ["1.100"]})[2]["g"] == [-1]
    structure = prepare_formula("y ~ (1 | g)", TABLE | {"g": ["1.10", "1.100"] * 6}).spec
    with pytest.raises(ValueError, match="equals both"):
        structure.read_table({"g": [1.1]})


def test_series_must_share_an_index():
    table = pd.DataFrame(TABLE | {"w": np.arange(1.0, 13)})
    reversed_weights = table["w"][::-1]
    for rows in [table, dict(table.items())]:
        with pytest.raises(ValueError, match="index of weights differs"):
            prepare_formula("y ~ (1 | g)", rows, weights=reversed_weights)
    with pytest.raises(ValueError, match="index of column 'w' differs from that of column 'y'"):
        lj.group(dict(table.items()) | {"w": reversed_weights}, "g")
    prepared = prepare_formula("y ~ (1 | g)", table[::-1], weights=reversed_weights)
    assert_array_equal(prepared.columns["(weight)"], np.arange(12, 0, -1))


ORDERED = build_dictionary([1, 2, 0] * 4, [40, 10, 20], ordered=True)


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(DOSES, [40, 10, 20]),
        pd.CategoricalIndex(DOSES, [40, 10, 20]),
        ORDERED,
        pa.chunked_array([ORDERED[:5], ORDERED[5:]]),
        pd.Series(pd.arrays.ArrowExtensionArray(ORDERED)),
        pl.Series(list(map(str, DOSES)), dtype=pl.Enum(["40", "10", "20"])),
    ],
)
def test_declared_levels_keep_their_order(column):
    table = TABLE | {"dose": column}
    names = prepare_formula("y ~ dose + (1 | g)", table).spec.fixed.design.names
    assert names == ["(Intercept)", "dose10", "dose20"]
    for by in ["g", "dose"]:
        data = lj.group(table, by)
        assert list(map(int, data.categories["dose"])) == [40, 10, 20]
        assert_array_equal(data.table()[0]["dose"], [1, 2, 0] * 4)
    assert list(map(int, data.levels)) == [10, 20, 40]


@pytest.mark.parametrize(
    "chunks",
    [
        [build_dictionary([0, None, 1] * 4, ["v", "u"])],
        [build_dictionary([0, 1, 2] * 4, ["v", None, "u"])],
        [
            build_dictionary([0, None, 1] * 2, ["v", "u"]),
            build_dictionary([2, None, 0] * 2, ["u", "unused", "v"]),
        ],
        [pa.array(["v", None, "u"] * 2, pa.string_view())] * 2,
    ],
)
@pytest.mark.parametrize("is_pandas", [False, True])
def test_arrow_nulls_are_missing(chunks, is_pandas):
    table = pa.table(TABLE | {"a": pa.chunked_array(chunks)})
    table = table.to_pandas(types_mapper=pd.ArrowDtype) if is_pandas else table
    prepared = prepare_formula("y ~ a + (1 | g)", table)
    assert_array_equal(prepared.kept_rows % 3, [0, 2] * 4)
    assert_array_equal(prepared.columns["[a[1]]"], [1, 0] * 4)
    assert list(lj.group(table, "g").categories["a"]) == ["u", "v"]


UNUSUAL_COLUMNS = [
    pl.Series([2**100, None, 1] * 4, dtype=pl.Int128),
    pl.Series([{"a": 1}, None] * 6),
    pl.Series([[1], [1, 2], None] * 4),
    pl.Series([b"a", None] * 6),
    pl.Series([datetime.time(1), None] * 6),
    pl.Series([object()] * 12, dtype=pl.Object),
    pl.Series([None] * 12, dtype=pl.String),
    pl.Series([[1.0, None], [2.0, 3.0], None] * 4, dtype=pl.Array(pl.Float64, 2)),
    np.arange(12, dtype=np.longdouble),
    np.arange(12) * 1j,
    np.zeros(12, [("a", int), ("b", float)]),
    np.array([["a", "b"]] * 12),
    pd.Series(np.arange(12, dtype=np.longdouble)),
    pd.Series(np.tile(DAYS, 4).astype("M8[ns]"), dtype="category"),
    pd.cut(np.arange(12), 3),
    pd.period_range("2020-01", periods=12, freq="M"),
    pd.arrays.SparseArray([0.0, np.nan, 1.0] * 4),
    pd.Series([{"a": 1}, "text", [1], pd.NA] * 3),
    pa.array([{"a": 1}, None] * 6),
    pa.array([[("a", 1)], None] * 6, pa.map_(pa.string(), pa.int8())),
    pa.array([decimal.Decimal("1.5"), None] * 6),
    pa.array([1, None] * 6, pa.time64("ns")),
    pa.array([b"a", None] * 6, pa.binary_view()),
    pa.nulls(12),
]


@pytest.mark.parametrize("column", UNUSUAL_COLUMNS, ids=range(len(UNUSUAL_COLUMNS)))
def test_an_unused_column_of_any_dtype_is_ignored(column):
    table = TABLE | {"unused": column}
    assert_array_equal(lj.group(table, "g").table()[0]["y"], TABLE["y"])
    assert len(prepare_formula("y ~ (1 | g)", table).kept_rows) == 12


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(DOSES, dtype=pl.Int128),
        pl.Series(DOSES, dtype=pl.Decimal(5, 1)),
        np.array(DOSES, np.longdouble),
        pd.Index(DOSES),
        pd.array(DOSES, "Int8"),
        pa.array(DOSES, pa.uint16()),
    ],
)
def test_numbers_of_any_dtype_are_read(column):
    table = TABLE | {"dose": column}
    assert_array_equal(lj.group(table, "g").table()[0]["dose"], DOSES)
    assert_array_equal(prepare_formula("y ~ dose + (1 | g)", table).columns["[dose]"], DOSES)


@pytest.mark.parametrize("library", LIBRARIES)
def test_missing_booleans_are_not_true(library):
    table = library(TABLE | {"flag": [True, False, False, None] * 3})
    prepared = prepare_formula("y ~ I(flag - mean(flag)) + (1 | g)", table)
    assert_allclose(prepared.columns["[I(flag - mean(flag))]"], [2 / 3, -1 / 3, -1 / 3] * 3)
    rows, _ = extract_rows(lj.group(table, "g"))
    assert_array_equal(rows["flag"], [1, 0, 0, np.nan] * 3)


@given(st.lists(st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_factorise_equals_unique(values):
    expected = np.unique(values, return_inverse=True)
    for actual, reference in zip(factorise(np.array(values)), expected, strict=True):
        assert_array_equal(actual, reference)


@pytest.mark.parametrize(
    ("column", "literal"),
    [(DECIMALS.astype(np.float32), "30.9"), (2**60 + np.arange(3), 2**60 + 1)],
)
@pytest.mark.parametrize("comparison", ["== {}", "%in% c({}, 7)"])
def test_a_literal_is_compared_in_the_dtype_of_the_column(column, literal, comparison):
    table = TABLE | {"x": np.tile(column, 4)}
    prepared = prepare_formula(f"y ~ I(x {comparison.format(literal)}) + (1 | g)", table)
    assert_array_equal(prepared.columns[prepared.spec.fixed.design.keys[1]], [0, 1, 0] * 4)


@given(
    st.lists(st.text("aA01.+- \u200b\u0301éａ", max_size=5), max_size=6),
    st.sampled_from(["", "ab"]),
)
def test_the_fast_filter_misses_no_near_duplicates(texts, prefix):
    texts = [prefix + text for text in texts]
    if len(set(map(labels_module._normalise_text, texts))) < len(texts):
        assert labels_module._may_have_near_duplicates(texts)
