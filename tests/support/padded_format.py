"""A second format for any pattern, written as a new one would be: with no change to a caller."""

from dataclasses import dataclass, field

import jax

from laplace_jax.linalg import lanes
from laplace_jax.linalg.dense import factorize_dense
from laplace_jax.linalg.pattern import build_pattern, pad_pattern
from laplace_jax.linalg.sparse import SparseFormat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedFormat(SparseFormat):
    """Factorises each block as one dense matrix."""

    stored_pattern: object
    sizes: tuple = field(metadata={"static": True})

    pattern = property(lambda self: self.stored_pattern)
    padded_order = property(lambda self: range(len(self.sizes)))
    max_dense_size = property(lambda self: self.dimension)

    def replace_pattern(self, pattern):
        return PaddedFormat(jax.device_put(pad_pattern(pattern)), self.sizes)

    def factorize(self, hessian, diagonal=None):
        diagonal = self.get_diagonal(hessian) if diagonal is None else diagonal
        matrix = lanes.set_diagonal(self.to_dense(hessian), self.pad_vector(diagonal, 1))
        return PaddedFactorization(self, factorize_dense(matrix))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedFactorization:
    format: PaddedFormat
    dense: object

    pivots = property(lambda self: self.format.unpad_vector(self.dense.pivots))
    is_definite = property(lambda self: self.dense.is_definite)

    def solve_system(self, vector):
        return self.format.unpad_vector(self.dense.solve_system(self.format.pad_vector(vector)))

    def solve_transposed_factor(self, noise):
        padded = self.format.pad_vector(noise)
        return self.format.unpad_vector(self.dense.solve_transposed_factor(padded))

    def compute_log_determinant(self):
        return self.dense.compute_log_determinant()

    def compute_selected_inverse(self):
        inverse, format = self.dense.compute_selected_inverse(), self.format
        zero = format.create_zero_hessian(self.pivots)
        entries = format.split_entries(jax.vjp(format.to_dense, zero)[1](inverse)[0])
        return format.join_entries({(g, h): x / (1 + (g != h)) for (g, h), x in entries.items()})


def select_padded_format(levels):
    return PaddedFormat(None, (1,) * len(levels)).replace_pattern(build_pattern(levels))
