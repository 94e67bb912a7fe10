"""Write api.md from the docstrings. With --check, fail if it is out of date."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import laplace_jax as lj
from laplace_jax.diagnostics.report import Evidence
from laplace_jax.formulas.result import GlmmFit
from laplace_jax.formulas.simulation import Bootstrap
from laplace_jax.inference.profile import Profile
from laplace_jax.inference.table import Table
from laplace_jax.optimization.accuracy import Accuracy
from laplace_jax.pk.goodness import GoodnessOfFit

PAGE = Path(__file__).with_name("api.md")
MADE_BY_USERS = lj.Model, lj.Laplace, lj.Quadrature, lj.Importance, lj.FO, lj.FOCE, lj.Newton
RETURNED = Accuracy, Bootstrap, Evidence, GlmmFit, GoodnessOfFit, Profile, Table
# What the library and JAX call on these classes, and users do not.
INTERNAL = re.compile(r"_|tree_|(check|estimate|points|resizable|rewrite|cell_levels)$")


def signature(item: Any) -> str:
    shown = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name not in ("self", "common", "predictions")
        and (item, parameter.name) != (lj.Model, "response")
    ]
    return str(inspect.Signature(shown)).replace(repr(lj.Newton()), "Newton()")


def markdown(item: Any) -> str:
    """Sections of entries become lists, and examples become blocks."""
    text = inspect.cleandoc(item.__doc__ or "")
    if text.startswith(getattr(item, "__name__", "") + "("):
        return ""
    text, _, example = text.partition("Example:\n")
    text = re.sub(r"^(Args|Attributes|Warns):$", r"\1:\n", text, flags=re.M)
    text = re.sub(r"^    (\*?\w+):", r"- `\1`:", text, flags=re.M).replace("\n" + " " * 8, "\n  ")
    return text + (f"```pycon\n{inspect.cleandoc(chr(10) + example)}\n```" if example else "")


def entry(name: str, item: Any, called: bool) -> Iterator[str]:
    yield f"### {name}"
    yield f"`{name}{signature(item)}`" if called else ""
    yield markdown(item)
    for key, member in vars(item).items() if inspect.isclass(item) else ():
        is_property, inherited = isinstance(member, property), hasattr(item.__base__, key)
        if not (INTERNAL.match(key) or inherited) and (is_property or inspect.isroutine(member)):
            member = member.fget if is_property else getattr(item, key)
            yield f"**`.{key}{'' if is_property else signature(member)}`** {markdown(member)}"


def page() -> Iterator[str]:
    yield "# API reference\n\nWritten from the docstrings by `./run docs/make_reference.py`."
    public = {name: getattr(lj, name) for name in lj.__all__ if name != "families"}
    yield "## Functions"
    for name, item in public.items():
        yield from entry(f"lj.{name}", item, True) if inspect.isfunction(item) else ()
    yield "## Models, methods and the solver"
    for item in MADE_BY_USERS:
        yield from entry(f"lj.{item.__name__}", item, True)
    yield "## Results"
    for name, item in public.items():
        if inspect.isclass(item) and item not in MADE_BY_USERS:
            yield from entry(f"lj.{name}", item, False)
    for item in RETURNED:
        yield from entry(item.__name__, item, False)
    yield f"## lj.families\n\n{markdown(lj.families)}"
    for name in sorted(set(lj.families.__all__) - {"Family"}):
        item = getattr(lj.families, name)
        yield f"**`{name}{signature(item)}`** {markdown(item)}"


if __name__ == "__main__":
    text = "\n\n".join(part.strip() for part in page() if part) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(text, "utf-8")
    elif PAGE.read_text("utf-8") != text:
        sys.exit("docs/api.md is out of date. Run ./run docs/make_reference.py")
