"""Every Hessian format on every pattern that it takes, in both precisions, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from laplace_jax.linalg.dense import DenseFormat
from laplace_jax.linalg.selection import select_format
from tests.support.padded_format import select_padded_format


def draw_levels(counts, cell_count):
    rng = np.random.default_rng(cell_count)
    return [np.unique(rng.integers(n, size=cell_count), return_inverse=True)[1] for n in counts]


CELLS = np.arange(24)
# The level of each cell in each factor, and the latents in a level.
INDEPENDENT = {
    f"{count} clusters of {size}": ([np.arange(count)], (size,))
    for size, count in [(1, 4), (3, 4), (5, 3), (5, 12), (16, 40)]
}
CONNECTED = {
    "nested": ([CELLS, CELLS // 3, np.minimum(CELLS // 6, 2)], (2, 1, 2)),
    "bordered": ([CELLS, 0 * CELLS], (1, 5)),
    "two crossed blocks": ([CELLS // 2, CELLS % 2 + 2 * (CELLS >= 16)], (2, 3)),
}
LARGE = {
    "sparse crossing": (draw_levels((300, 40), 900), (1, 1)),
    "filled crossing": (draw_levels((150, 12, 3), 3000), (1, 1, 1)),
    "scattered crossing": (draw_levels((400, 400), 420), (1, 1)),
}
PATTERNS = INDEPENDENT | CONNECTED | LARGE
FORMATS = {"dense": None, "multilevel": select_format, "padded": select_padded_format}
CASES = [
    *[("dense", name) for name in INDEPENDENT],
    *[("multilevel", name) for name in ["4 clusters of 3", *CONNECTED, *LARGE]],
    *[("padded", name) for name in CONNECTED],
]


class DenseOracle:
    """A random definite matrix on a pattern, in the order of a format's flattened vectors."""

    def __init__(self, format_name, pattern_name):
        levels, sizes = PATTERNS[pattern_name]
        self.format, self.blocks = DenseFormat(sizes), [levels[0]]
        if select := FORMATS[format_name]:
            format = select({str(f): own for f, own in enumerate(levels)})
            order = list(map(int, format.pattern.names))
            levels, sizes = [levels[f] for f in order], [sizes[f] for f in order]
            self.format, self.blocks = format.resize_levels(sizes), format.pattern.blocks
        lengths = [size * (own.max() + 1) for size, own in zip(sizes, levels, strict=True)]
        parts = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        self.indices = [part.reshape(size, -1) for part, size in zip(parts, sizes, strict=True)]
        self.block_of_latent = np.hstack(list(map(np.tile, self.blocks, sizes)))
        self.cell_latents = np.vstack(
            [x[:, own] for x, own in zip(self.indices, levels, strict=True)]
        ).T
        self.levels, self.matrix, self.rng = levels, np.eye(sum(lengths)), np.random.default_rng(0)
        for latents in self.cell_latents:
            factor = self.rng.normal(size=(len(latents), 2))
            self.matrix[np.ix_(latents, latents)] += factor @ factor.T

    def to_entries(self, matrix):
        if isinstance(self.format, DenseFormat):
            return matrix[self.indices[0][:, None], self.indices[0][None]]
        entries = []
        for g, h in self.format.pattern.entry_counts:
            first, second = map(np.asarray, self.format.pattern.get_entry_levels((g, h)))
            # A repeat of the last pair only pads the pattern.
            is_real = np.r_[True, (np.diff(first) != 0) | (np.diff(second) != 0)]
            entries.append(
                matrix[self.indices[g][:, None, first], self.indices[h][None, :, second]] * is_real
            )
        return np.hstack([part.ravel() for part in entries])[:, None, None]

    def to_vector(self, values):
        return values.reshape(self.format.get_vector_shape(self.block_of_latent.max() + 1))


@jax.jit
def run_protocol(format, hessian, vector, diagonal):
    factorization = jax.tree.map(lambda leaf: leaf, format.factorize(hessian))
    modified = format.factorize(hessian, diagonal)
    return {
        "solution": factorization.solve_system(vector),
        "noise": factorization.solve_transposed_factor(vector),
        "log_determinant": factorization.compute_log_determinant(),
        "inverse": factorization.compute_selected_inverse(),
        "is_definite": factorization.is_definite,
        "modified_solution": modified.solve_system(vector),
        "modified_is_definite": modified.is_definite,
        "diagonal": format.get_diagonal(hessian),
        "dot": format.dot(vector, vector),
        "padded": format.pad_vector(vector),
        "unpadded": format.unpad_vector(format.pad_vector(vector)),
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-4)])
@pytest.mark.parametrize(("format_name", "pattern_name"), CASES)
def test_a_format_equals_dense_algebra(format_name, pattern_name, dtype, tolerance):
    oracle = DenseOracle(format_name, pattern_name)
    matrix, blocks = oracle.matrix, oracle.block_of_latent
    vector = oracle.rng.permutation(np.arange(1.0, len(matrix) + 1)) / 1024
    # Block 0 becomes indefinite.
    diagonal = np.where(np.arange(len(matrix)) == np.argmax(blocks == 0), -1, 2 * np.diag(matrix))
    inputs = oracle.to_entries(matrix), oracle.to_vector(vector), oracle.to_vector(diagonal)
    with jax.default_matmul_precision("highest"):
        actual = jax.device_get(run_protocol(oracle.format, *(x.astype(dtype) for x in inputs)))
    assert {x.dtype for x in actual.values()} == {np.dtype(dtype), np.dtype(bool)}

    def check(name, expected, selection=slice(None)):
        assert_allclose(
            actual[name].ravel()[selection], np.ravel(expected)[selection], tolerance, tolerance
        )

    inverse, is_valid = np.linalg.inv(matrix), blocks > 0
    check("solution", inverse @ vector)
    check(
        "inverse", oracle.to_entries(inverse), oracle.to_entries(np.ones_like(matrix)).ravel() > 0
    )
    check(
        "modified_solution",
        np.linalg.solve(matrix + np.diag(diagonal - np.diag(matrix)), vector),
        is_valid,
    )
    check("diagonal", np.diag(matrix))
    check("dot", np.bincount(blocks, vector**2))
    check("unpadded", vector)
    assert actual["is_definite"].all()
    assert actual["modified_is_definite"].tolist() == [k > 0 for k in range(blocks.max() + 1)]

    noise, log_determinants = np.empty_like(vector), []
    for padded in actual["padded"].T:
        # The vector's entries are distinct, so they identify the latents in their padded order.
        latents = np.argsort(vector)[(1024 * padded[padded > 0]).astype(int) - 1]
        noise[latents] = np.linalg.cholesky(inverse[np.ix_(latents, latents)]) @ vector[latents]
        log_determinants.append(np.linalg.slogdet(matrix[np.ix_(latents, latents)]).logabsdet)
    check("noise", noise)
    check("log_determinant", log_determinants)


@pytest.mark.parametrize(
    ("format_name", "pattern_name"),
    [("dense", "4 clusters of 3"), ("multilevel", "two crossed blocks"), ("padded", "nested")],
)
def test_joint_covariances_include_levels_that_share_no_cell(format_name, pattern_name):
    oracle = DenseOracle(format_name, pattern_name)
    levels = [oracle.rng.permutation(own)[:4] for own in oracle.levels]
    actual = oracle.format.compute_joint_covariances(oracle.to_entries(oracle.matrix), levels)
    latents = np.vstack([x[:, own] for x, own in zip(oracle.indices, levels, strict=True)]).T
    expected = np.linalg.inv(oracle.matrix)[latents[:, :, None], latents[:, None]]
    assert_allclose(actual, expected, atol=1e-12)
