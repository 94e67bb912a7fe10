"""A formula resolved against its table: its linear predictors, and the `Model` that they define."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array, PyTree
from laplace_jax.api.model import Model
from laplace_jax.data.factored import Factored, Labels
from laplace_jax.data.group import group
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.units import get_cluster_labels
from laplace_jax.distributions.families import Gaussian
from laplace_jax.formulas.design import INTERCEPT, DesignSpec
from laplace_jax.formulas.expressions import States
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.grouping import GroupingFactor
from laplace_jax.formulas.parser import Variable
from laplace_jax.formulas.responses import WEIGHT, Arrays, Columns, ResponseModel, Y

# Up to this number, separate columns are faster than a matrix.
_MAX_SEPARATE_COLUMNS = 16


class LinearPredictor(NamedTuple):
    """A design matrix times its coefficients, plus offsets."""

    design: DesignSpec
    offsets: tuple[Variable, ...] = ()

    def pack_columns(self, columns: Columns, frame: ModelFrame) -> Columns:
        """The design's columns and the offsets, in the layout that `evaluate_row` reads."""
        keys, offsets = self.design.keys, {v.text: frame.get_numbers(v) for v in self.offsets}
        if len(keys) > _MAX_SEPARATE_COLUMNS:
            return offsets | {" + ".join(keys): np.column_stack([columns[key] for key in keys])}
        return offsets | {key: columns[key] for key in keys if key != INTERCEPT}

    def evaluate_row(self, beta: Array, row: Arrays) -> Array:
        keys, terms = self.design.keys, [row[offset.text] for offset in self.offsets]
        if len(keys) > _MAX_SEPARATE_COLUMNS:
            terms.append(row[" + ".join(keys)] @ beta)
        else:
            terms += [beta[j] if k == INTERCEPT else beta[j] * row[k] for j, k in enumerate(keys)]
        return sum(terms[1:], terms[0]) if terms else jnp.zeros(())


class RandomTerm(NamedTuple):
    name: str
    """The factor's name, with a numeric suffix from its second term on."""
    factor: str
    predictor: LinearPredictor
    latent_slice: slice
    """Its entries in the factor's vector of latents."""


class FormulaSpec(NamedTuple):
    response: ResponseModel
    fixed: LinearPredictor
    zero: LinearPredictor | None
    random: tuple[RandomTerm, ...]
    factors: dict[str, GroupingFactor]
    states: States

    @property
    def predictors(self) -> list[LinearPredictor]:
        return [self.fixed, *filter(None, [self.zero]), *(term.predictor for term in self.random)]

    def select_factors(self, names: Sequence[str]) -> Self:
        """Drop the random terms of all other factors."""
        random = tuple(term for term in self.random if term.factor in names)
        return self._replace(random=random, factors={name: self.factors[name] for name in names})

    def read_table(self, table: object) -> tuple[ModelFrame, Columns, Columns]:
        """For new data: its model frame, its columns, and each row's level by factor."""
        variables = [v for design, offsets in self.predictors for v in (*design.levels, *offsets)]
        labels = [v for grouping in self.factors.values() for v in grouping.variables]
        frame = ModelFrame(table, variables, labels, self.states, is_new_data=True)
        if not frame.kept_rows.size:
            return frame, {}, {}
        columns: Columns = {}
        for predictor in self.predictors:
            columns |= predictor.pack_columns(predictor.design.build_columns(frame), frame)
        return frame, columns, {name: f.find_levels(frame) for name, f in self.factors.items()}

    def unpack_factors(self, value: Array | Arrays) -> Arrays:
        """`Model` and `Marginal` hold a bare value for one factor, and a dict for several."""
        return value if isinstance(value, Mapping) else dict.fromkeys(self.factors, value)

    def pack_factors[T](self, values: dict[str, T]) -> T | dict[str, T]:
        """The inverse of `unpack_factors`."""
        return next(iter(values.values())) if len(self.factors) == 1 else values

    def compute_etas(
        self, latents: Arrays, params: PyTree, row: Arrays
    ) -> tuple[jax.Array, Array | None]:
        """The linear predictors of the mean and of zero inflation, from standard normal latents."""
        eta = self.fixed.evaluate_row(params.get("beta"), row)
        for name, factor, predictor, latent_slice in self.random:
            # The loadings do not depend on the latents, and so stay outside the Newton loop.
            root, b = params["random"][name]["root"], latents[factor]
            for k in range(len(root)):
                eta += predictor.evaluate_row(root[:, k], row) * b[latent_slice.start + k]
        return jnp.asarray(eta), self.zero and self.zero.evaluate_row(params.get("zi"), row)

    def build_model(self) -> Model:
        def log_lik(b: Array | Arrays, params: PyTree, row: Arrays) -> Array:
            etas = self.compute_etas(self.unpack_factors(b), params, row)
            value = self.response.build_distribution(*etas, params, row).log_prob(row[Y])
            return row[WEIGHT] * value if self.response.has_likelihood_weights(row) else value

        def log_prior(b: jax.Array, *_: object) -> jax.Array:
            return Gaussian(0.0, 1.0).log_prob(b).sum()

        # The last term of each factor gives its dimension.
        latents = {term.factor: np.zeros(term.latent_slice.stop) for term in self.random}
        priors = dict.fromkeys(self.factors, log_prior)
        return Model.from_rows(log_lik, self.pack_factors(priors), self.pack_factors(latents))

    def group_rows(self, columns: Columns, levels: Columns) -> Grouped | Factored:
        """Group by code, which keeps the order of categories, and attach labels for messages."""
        labels = {name: grouping.levels for name, grouping in self.factors.items()}
        if len(labels) == 1:
            data = group(columns | levels, name := next(iter(labels)))
            return Grouped(data.arrays, data._get_metadata()._replace(levels=labels[name]))
        joint = group(columns | levels, list(labels))
        coded = (block.rpartition(" ") for block in get_cluster_labels(joint).tolist())
        blocks = np.array([f"{name} {labels[name][int(code)]}" for name, _, code in coded])
        return Factored(joint.cells, joint.format, joint.level_columns, Labels(labels, blocks))
