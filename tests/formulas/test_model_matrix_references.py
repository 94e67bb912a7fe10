"""Generated formulas give the rows, columns and names of R's `model.matrix`."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laplace_jax.formulas.design import DesignSpec
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.syntax import parse_formula

REFERENCES = json.loads(Path(__file__).with_name("formula_references.json").read_text())


def assert_matches_r(terms, indices, references):
    response, right_side = parse_formula(f"y ~ {terms}")
    table, fitted_state = references["table"], {}
    frame = ModelFrame(table, [response, *right_side.variables], [], fitted_state)
    design = DesignSpec.from_terms(right_side.terms, frame, response)
    expected = [references["columns"][index] for index in indices]
    assert design.names == [name for name, _ in expected]

    # The last rows, as new data, must get the same values.
    last_rows = {
        name: [values[row] for row in frame.kept_rows[-2:]] for name, values in table.items()
    }
    new_frame = ModelFrame(last_rows, right_side.variables, [], fitted_state, is_new_data=True)
    columns, new_columns = design.build_columns(frame), design.build_columns(new_frame)
    for key, (_, values) in zip(design.keys, expected, strict=True):
        values = np.array(values, float)
        assert_array_equal(frame.kept_rows, np.flatnonzero(~np.isnan(values)))
        assert_allclose(values[frame.kept_rows], columns.get(key, 0), rtol=1e-9, atol=1e-12)
        assert_allclose(
            values[frame.kept_rows[-2:]], new_columns.get(key, 0), rtol=1e-9, atol=1e-12
        )


@pytest.mark.parametrize(("terms", "indices"), REFERENCES["cases"], ids=lambda x: str(x)[:60])
def test_model_matrix_equals_that_of_r(terms, indices):
    assert_matches_r(terms, indices, REFERENCES)
