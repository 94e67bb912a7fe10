"""The families that a formula can name, and how each reads its response."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.data.labels import format_labels
from laplace_jax.distributions import families
from laplace_jax.distributions.links import LINKS
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.parser import Variable
from laplace_jax.formulas.values import RFactor, to_factor

Y, TRIALS, WEIGHT = "(response)", "(trials)", "(weight)"

type Columns = dict[str, np.ndarray]
type Arrays = Mapping[str, Array]
"""A row by column key, latents by grouping factor, or the parameters other than `random`."""


class FamilySpec(NamedTuple):
    links: tuple[str, ...]
    """The first is the default."""
    log_concave_links: tuple[str, ...]
    """Those with which the log density is concave in the linear predictor."""
    dispersion: str | None = None
    support: str = "numbers"
    is_in_support: Callable[[np.ndarray], np.ndarray] = np.isfinite


def _is_count(y: np.ndarray) -> np.ndarray:
    # A proportion times its trials is an integer only up to rounding.
    return (y >= 0) & (np.abs(y - np.rint(y)) < 1e-7 * (1 + np.sqrt(np.abs(y))))


_UNIT_INTERVAL = "numbers strictly between 0 and 1"
_LOG, _LOGIT = ("log",), ("logit",)
FAMILIES = {
    "gaussian": FamilySpec(("identity", "log"), ("identity",), "sigma"),
    "binomial": FamilySpec(tuple(LINKS), tuple(LINKS)),
    "poisson": FamilySpec(_LOG, _LOG, None, "counts", _is_count),
    "nbinom2": FamilySpec(_LOG, _LOG, "theta", "counts", _is_count),
    "gamma": FamilySpec(_LOG, _LOG, "shape", "positive numbers", lambda y: y > 0),
    "beta": FamilySpec(_LOGIT, (), "precision", _UNIT_INTERVAL, lambda y: (y > 0) & (y < 1)),
    "ordinal": FamilySpec(_LOGIT, _LOGIT),
}
_CONSTRUCTORS: dict[str, tuple[Callable[..., families.Family], *tuple[str, ...]]] = {
    "poisson": (families.Poisson,),
    "nbinom2": (families.NegativeBinomial, "theta"),
    "gamma": (families.Gamma, "shape"),
    "beta": (families.Beta, "precision"),
    "ordinal": (families.Ordinal, "thresholds"),
}
"""Each takes the linear predictor and then the named parameters."""


def resolve_family(family: str, link: str | None) -> tuple[str, str]:
    if not isinstance(family, str) or family.lower() not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}, not {family!r}.")
    links = FAMILIES[family.lower()].links
    if link is not None and link not in links:
        raise ValueError(f"The {family} family has the links {list(links)}, not {link!r}.")
    return family.lower(), link or links[0]


class ResponseModel(NamedTuple):
    """The distribution of one row, given its linear predictor."""

    family: str
    link: str
    labels: np.ndarray | None = None
    """The label for each code of a categorical response."""
    is_proportion: bool = False

    @property
    def dispersion(self) -> str | None:
        return FAMILIES[self.family].dispersion

    @property
    def category_count(self) -> int:
        return 0 if self.labels is None else len(self.labels)

    def has_likelihood_weights(self, row: Arrays) -> bool:
        """Whether weights multiply the log density, and so are not part of the distribution."""
        return WEIGHT in row and self.family != "gaussian"

    def build_distribution(
        self, eta: jax.Array, zero_eta: Array | None, params: Arrays, row: Arrays
    ) -> families.Family:
        result: families.Family
        if self.family == "gaussian":
            sd = params["sigma"] / jnp.sqrt(row[WEIGHT]) if WEIGHT in row else params["sigma"]
            result = families.Gaussian(self.compute_mean(eta, None, params), sd)
        elif TRIALS in row:
            result = families.Binomial(eta, row[TRIALS], self.link)
        elif self.family == "binomial":
            result = families.Bernoulli(eta, self.link)
        else:
            constructor, *names = _CONSTRUCTORS[self.family]
            result = constructor(eta, *(params[name] for name in names))
        return result if zero_eta is None else families.ZeroInflated(result, zero_eta)

    def compute_mean(self, eta: jax.Array, zero_eta: Array | None, params: Arrays) -> jax.Array:
        """For a binomial, that of one trial. For an ordinal, the probability of each category."""
        if self.family == "ordinal":
            categories = jnp.arange(len(params["thresholds"]) + 1)
            return jnp.exp(families.Ordinal(eta, params["thresholds"]).log_prob(categories))
        if self.link != "identity":
            eta = jnp.exp(eta if self.link == "log" else LINKS[self.link].log_success(eta))
        return eta if zero_eta is None else eta * jax.nn.sigmoid(-zero_eta)

    def decode_draws(self, y: np.ndarray, columns: Columns) -> np.ndarray:
        """Convert draws to the form that the response had in the table."""
        if self.is_proportion:
            return y / columns[TRIALS]
        return y if self.labels is None else self.labels[y]


def read_response(
    family: str, link: str, variable: Variable, frame: ModelFrame
) -> tuple[ResponseModel, Columns]:
    value, weights, labels = frame[variable], frame.weights, None
    columns = {} if weights is None else {WEIGHT: weights}
    prefix = f"For the {family} family, the response {variable.text} must hold"
    if isinstance(value, np.ndarray) and value.ndim > 1:
        if family != "binomial" or variable.function != "cbind" or value.shape[1] != 2:
            hint = 'cbind(successes, failures) is for family="binomial"'
            raise ValueError(f"{prefix} one column. {hint}.")
        frame.require_rows(_is_count(value), f"{prefix} counts of successes and failures", value)
        value = np.rint(value)
        return ResponseModel(family, link), columns | {Y: value[:, 0], TRIALS: value.sum(axis=1)}
    if family == "ordinal" or (family == "binomial" and isinstance(value, RFactor)):
        frame.require_categories(variable)
        labels, y = to_factor(value).get_used_levels()
        if len(labels) < 2 or (family == "binomial" and len(labels) > 2):
            expected = "two levels" if family == "binomial" else "two or more levels"
            raise ValueError(
                f"{prefix} {expected}, not {len(labels)}: {format_labels(labels[:6])}."
            )
        if family == "ordinal" and not to_factor(value).is_ordered:
            raise ValueError(
                f"{prefix} levels in a known order, which text lacks. Use numbers, a categorical "
                f'column, or factor({variable.text}, levels = c("low", "high")).'
            )
    else:
        y, spec = frame.get_numbers(variable), FAMILIES[family]
        frame.require_rows(spec.is_in_support(y), f"{prefix} {spec.support}", y)
        y = np.rint(y) if spec.support == "counts" else y
        if family == "binomial" and isinstance(value, np.ndarray) and value.dtype == bool:
            labels = np.array([False, True])
    if family == "binomial":
        has_trials = weights is not None and _is_count(weights).all()
        trials = np.rint(weights) if weights is not None and has_trials else np.ones(len(y))
        successes = np.rint(y * trials)
        # Proportions are often stored to a few digits.
        is_valid = (np.abs(y * trials - successes) <= 1e-3 * has_trials) & (y >= 0) & (y <= 1)
        forms = "0 or 1, or proportions of the trials in weights=, or cbind(successes, failures)"
        frame.require_rows(is_valid, f"{prefix} {forms}", y)
        if has_trials:
            return ResponseModel(family, link, labels, True), {Y: successes, TRIALS: trials}
    return ResponseModel(family, link, labels), columns | {Y: np.asarray(y, float)}
