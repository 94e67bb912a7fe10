"""Initial values for a formula's parameters, from a least-squares fit on the link scale."""

from collections import OrderedDict
from itertools import pairwise

import numpy as np
from scipy.special import logit, ndtri

from laplace_jax.data.labels import format_labels
from laplace_jax.formulas.covariance import RandomEffectCovariance
from laplace_jax.formulas.design import INTERCEPT
from laplace_jax.formulas.responses import TRIALS, WEIGHT, Columns, ResponseModel, Y
from laplace_jax.formulas.spec import FormulaSpec, RandomTerm
from laplace_jax.optimization.markers import Bijector, Elementwise, LogOdds

type InitialParams = OrderedDict[str, Elementwise | OrderedDict[str, RandomEffectCovariance]]

# Beyond this |mean| / SD of a covariate, its random slope is nearly collinear with the intercept.
_MAX_UNCENTRED_MEAN = 5.0
_LINKS = {"logit": logit, "probit": ndtri, "cloglog": lambda p: np.log(-np.log1p(-p))}


def apply_link(response: ResponseModel, columns: Columns) -> np.ndarray:
    """The link of the response, after shrinking it into the interior of its range."""
    y = columns[Y]
    if response.family == "ordinal":
        return np.zeros(len(y))
    if response.family == "binomial":
        y = (y + 0.5) / (columns.get(TRIALS, 1) + 1)
    elif response.family in ("poisson", "nbinom2"):
        y = y + np.clip(y.mean(), 1e-3, 0.5)
    elif (response.family, response.link) == ("gaussian", "log"):
        y = np.maximum(y, np.abs(y).mean() / 100 or 1)
    return y if response.link == "identity" else _LINKS.get(response.link, np.log)(y)


def compute_initial_params(
    spec: FormulaSpec,
    columns: Columns,
    levels: Columns,
    beta: np.ndarray,
    residuals: np.ndarray,
    reml: bool,
) -> InitialParams:
    """The marked parameters, in the order in which they are reported."""
    response, names = spec.response, spec.fixed.design.names
    params: InitialParams = OrderedDict()
    if response.family == "ordinal":
        cdf = np.cumsum(np.bincount(columns[Y].astype(int)))[:-1] / len(residuals)
        labels = tuple(map("|".join, pairwise(format_labels(response.labels))))
        params["thresholds"] = Elementwise(logit(cdf) - residuals.mean(), names=labels)
    if names:
        params["beta"] = Elementwise(beta, integrated=reml, names=tuple(names))
    if spec.zero and (zero := spec.zero.design.names):
        start = np.where(np.array(zero) == INTERCEPT, -1.0, 0.0)
        labels = tuple(f"zi~{name}" for name in zero)
        params["zi"] = LogOdds(start, names=labels, is_intercept=zero == [INTERCEPT])

    between, within = _estimate_sds(residuals, levels)
    if response.link != "identity":
        minimum = 0.1 if response.dispersion else 0.5
        between = {name: float(np.clip(sd, minimum, 2)) for name, sd in between.items()}
    params["random"] = OrderedDict(
        (term.name, _initialize_covariance(term, columns, between[term.factor]))
        for term in spec.random
    )
    if name := response.dispersion:
        value = {"theta": 2.0, "shape": within**-2 + 0.5, "precision": 4 * within**-2 + 1}.get(name)
        if value is None:
            unit = 1 if response.link == "identity" else np.abs(columns[Y]).mean()
            value = within * unit * np.sqrt(np.median(columns.get(WEIGHT, 1)))
        label = f"({name})" if name in names else name
        params[name] = Elementwise(np.asarray(value, float), Bijector(0), names=(label,))
    return params


def _estimate_sds(residuals: np.ndarray, levels: Columns) -> tuple[dict[str, float], float]:
    """Rough SDs between the levels of each factor, and the least SD within the levels of one."""
    total = float(np.sqrt(np.mean(residuals**2))) or 1.0
    between, within = {}, total
    for name, level in levels.items():
        means = np.bincount(level, residuals) / np.bincount(level)
        between[name] = max(float(np.sqrt(np.mean(means**2) / len(levels))), total / 5)
        if df := len(level) - len(means):
            within = min(within, float(np.linalg.norm(residuals - means[level]) / df**0.5))
    return between, within or total


def _initialize_covariance(term: RandomTerm, columns: Columns, sd: float) -> RandomEffectCovariance:
    """Each effect starts with an equal fraction of the linear predictor's variance."""
    design = term.predictor.design
    mean, std = np.array([(columns[key].mean(), columns[key].std()) for key in design.keys]).T
    is_centred = (abs(mean) > _MAX_UNCENTRED_MEAN * std) & (std > 0) & (design.keys[0] == INTERCEPT)
    rms, basis = np.hypot(mean * ~is_centred, std), None
    if is_centred.any():
        basis = np.eye(len(mean))
        basis[0, is_centred] = -mean[is_centred]
    effects = design.names
    names = [
        f"sd_{effects[i]}|{term.name}" if i == j else f"cor_{effects[i]}.{effects[j]}|{term.name}"
        for i, j in zip(*np.tril_indices(len(effects)), strict=True)
    ]
    return RandomEffectCovariance(np.diag((sd / rms) ** 2 / len(rms)), False, tuple(names), basis)
