"""How often `diagnose` is wrong, on seeded integrands whose integrals have closed forms."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

LARGE_ERROR, SMALL_ERROR = 0.05, 0.005


class Case(NamedTuple):
    log_f: Callable[..., jax.Array]
    start: np.ndarray
    log_integral: float
    bounds: Any = None


def draw_log_uniform(rng: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def draw_skewed(rng: np.random.Generator, q: int) -> Case:
    a = q * draw_log_uniform(rng, 0.3, 100) * draw_log_uniform(rng, 0.5, 2, q)
    return Case(lambda x: (a * x - jnp.exp(x)).sum(), np.log(a), special.gammaln(a).sum())


def draw_dirichlet(rng: np.random.Generator, q: int) -> Case:
    a = q * draw_log_uniform(rng, 0.3, 100) * draw_log_uniform(rng, 0.3, 3, q + 1)
    exact = special.gammaln(a).sum() - special.gammaln(a.sum())
    return Case(lambda x: a @ jax.nn.log_softmax(jnp.append(x, 0.0)), np.zeros(q), exact)


def draw_heavy_tailed(rng: np.random.Generator, q: int) -> Case:
    df = draw_log_uniform(rng, 1, 600 * q**1.5)
    exact = -stats.multivariate_t.logpdf(np.zeros(q), np.zeros(q), df=df)
    return Case(lambda x: -(df + q) / 2 * jnp.log1p(x @ x / df), np.zeros(q), exact)


def _make_mixture(weight: float, mean: np.ndarray, sd: float) -> Case:
    q = len(mean)
    weights = np.log([1 - weight, weight / sd**q])

    def log_f(x: jax.Array) -> jax.Array:
        squares = jnp.array([x @ x, (x - mean) @ (x - mean) / sd**2])
        return jax.nn.logsumexp(weights - squares / 2)

    return Case(log_f, np.zeros(q), q * np.log(2 * np.pi) / 2)


def draw_two_moded(rng: np.random.Generator, q: int) -> Case:
    mean = draw_log_uniform(rng, 2, 40) * stats.uniform_direction.rvs(q + 1, random_state=rng)[:q]
    return _make_mixture(draw_log_uniform(rng, 5e-4, 0.7), mean, draw_log_uniform(rng, 0.4, 2.5))


def draw_contaminated(rng: np.random.Generator, q: int) -> Case:
    return _make_mixture(
        draw_log_uniform(rng, 5e-4, 0.5), np.zeros(q), draw_log_uniform(rng, 1.5, 30)
    )


def draw_bounded(rng: np.random.Generator, q: int) -> Case:
    a, b = 2 + q * draw_log_uniform(rng, 1, 1000) * draw_log_uniform(rng, 0.2, 5, (2, q))

    def log_f(x: jax.Array) -> jax.Array:
        return ((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x)).sum()

    return Case(log_f, np.full(q, 0.5), special.betaln(a, b).sum(), (0.0, 1.0))


FAMILIES = [
    draw_skewed,
    draw_dirichlet,
    draw_heavy_tailed,
    draw_two_moded,
    draw_contaminated,
    draw_bounded,
]


def apply_random_affine_map(case: Case, rng: np.random.Generator) -> Case:
    """Rotate, stretch and shift an unbounded case, and perturb its starting point."""
    q = len(case.start)
    if case.bounds is not None:
        return case
    rotation = np.linalg.qr(rng.normal(size=(q, q)))[0]
    matrix, shift = rotation * draw_log_uniform(rng, 0.01, 100, q), 3 * rng.normal(size=q)
    start = np.linalg.solve(matrix, case.start + 0.3 * rng.normal(size=q) - shift)
    log_integral = case.log_integral - np.linalg.slogdet(matrix)[1]
    return Case(lambda x: case.log_f(matrix @ x + shift), start, log_integral)


def diagnose_cases(
    family: Callable[..., Case], q: int, seeds: range
) -> Iterator[tuple[float, bool]]:
    """For each seed, Laplace's absolute error and `diagnose`'s `reliable` flag."""
    for seed in seeds:
        rng = np.random.default_rng([seed, q, FAMILIES.index(family)])
        case = apply_random_affine_map(family(rng, q), rng)
        report = lj.diagnose(case.log_f, case.start, bounds=case.bounds)
        yield abs(report.log_value - case.log_integral), report.reliable


def format_row(name: str, results: list[tuple[float, bool]]) -> str:
    """A failed integral has an error of NaN, and counts in neither rate."""
    errors, reliable = map(np.array, zip(*results, strict=True))
    is_large, is_small = errors > LARGE_ERROR, errors < SMALL_ERROR
    return (
        f"| {name} | {len(errors)} | {np.sum(is_large & reliable)} of {is_large.sum()} "
        f"| {np.sum(is_small & ~reliable)} of {is_small.sum()} | {np.isnan(errors).sum()} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=40, help="for each family and dimension")
    parser.add_argument("--dimensions", type=int, nargs="+", default=[1, 2, 3, 5, 10])
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(
        f"| Family | Cases | Error > {LARGE_ERROR}, called reliable "
        f"| Error < {SMALL_ERROR}, called not | Failed |"
    )
    print("|---|--:|--:|--:|--:|")
    all_results = []
    for family in FAMILIES:
        results = [
            result for q in options.dimensions for result in diagnose_cases(family, q, seeds)
        ]
        print(format_row(family.__name__.removeprefix("draw_"), results), flush=True)
        all_results += results
        jax.clear_caches()
    print(format_row("all", all_results))


if __name__ == "__main__":
    main()
