"""Parse R source into an expression tree with R's operator precedence. Nothing is executed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

import numpy as np

MAX_DEPTH = 100

_NAME = r"(?:[^\W\d]|\.)[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)L?
    |(?P<name>{_NAME})|`(?P<quoted>[^`]+)`|(?P<text>"[^"]*"|'[^']*')
    |(?P<operator>%in%|\|\||\*\*|[<>=!]=|[-+*/^:~|&!<>=(),])|(?P<other>%[^%\s]*%|\S)""",
    re.VERBOSE,
)
_COMPARISON, _POWER = 4, 10
_BINARY_PRECEDENCE = {
    **dict.fromkeys(["|", "||"], 1),
    "&": 2,
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], _COMPARISON),
    **dict.fromkeys(["+", "-"], 5),
    **dict.fromkeys(["*", "/"], 6),
    "%in%": 7,
    ":": 8,
    "^": _POWER,
}
_UNARY_PRECEDENCE = {"!": 3, "+": 9, "-": 9}

type NodeKind = Literal["number", "text", "name", "call", "parentheses", "unary", "chain"]


class Token(NamedTuple):
    kind: str
    """"number", "name", "text", or the operator itself."""
    value: str


@dataclass(frozen=True)
class Expression:
    """A node of the tree. Nodes are equal if R prints them alike.

    Operators of equal precedence form one "chain", so a long sum adds no depth.

    Attributes:
        text: The source as R prints it, independent of its whitespace.
        value: The constant, the name of the column or function, or the unary operator.
        labels: The operators between the operands of a chain, or the argument names of a call,
            with "" for a positional argument.
    """

    text: str
    kind: NodeKind = field(compare=False)
    value: str = field(default="", compare=False)
    operands: tuple["Expression", ...] = field(default=(), compare=False, repr=False)
    labels: tuple[str, ...] = field(default=(), compare=False)
    depth: int = field(default=0, compare=False)

    @property
    def function(self) -> str | None:
        return self.value if self.kind == "call" else None

    def walk_nodes(self) -> Iterator["Expression"]:
        """This node and all below it, in the order of the source."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.operands)

    def __deepcopy__(self, memo: object) -> "Expression":
        # It is immutable, and copying a tree of MAX_DEPTH levels would overflow the stack.
        return self


type Variable = Expression
"""An expression that is evaluated on the table, as opposed to one that combines terms."""


def tokenize_formula(source: str) -> list[Token]:
    tokens, depth = [], 0
    for match in _TOKEN.finditer(source):
        kind = str(match.lastgroup)
        value = match[kind]
        if kind == "other":
            raise ValueError(
                f"{value!r} is not supported in the formula {source!r}. If it is part of a "
                "column's name, put the name in backticks."
            )
        if kind == "operator":
            kind = value = "^" if value == "**" else value
        tokens.append(Token("name" if kind == "quoted" else kind, value))
        depth += (kind == "(") - (kind == ")")
        if depth < 0:
            break
    if depth:
        raise ValueError(f"The parentheses do not match in the formula {source!r}.")
    return tokens


def parse_expression(tokens: list[Token]) -> Expression:
    parser = _Parser(tokens)
    expression = parser.parse_binary(0, 0)
    parser.expect_token("end")
    return expression


class _Parser:
    """A recursive descent parser with precedence climbing."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens, self.index = [*tokens, Token("end", "")], 0

    @property
    def next_kind(self) -> str:
        return self.tokens[self.index].kind

    def consume_token(self) -> Token:
        self.index += 1
        return self.tokens[self.index - 1]

    def expect_token(self, kind: str) -> None:
        if self.next_kind != kind:
            self.raise_syntax_error()
        self.index += 1

    def raise_syntax_error(self) -> NoReturn:
        context = " ".join(value for _, value in self.tokens[max(self.index - 8, 0) : self.index])
        found = "end" if self.next_kind == "end" else repr(self.tokens[self.index].value)
        location = f" after {context!r}" if context else ""
        raise ValueError(f"Cannot read the formula: unexpected {found}{location}.")

    def parse_binary(self, min_precedence: int, depth: int) -> Expression:
        _check_depth(depth)
        left = self.parse_operand(depth)
        while (precedence := _BINARY_PRECEDENCE.get(self.next_kind, -1)) >= min_precedence:
            operands, operators, text = [left], list[str](), [left.text]
            while _BINARY_PRECEDENCE.get(self.next_kind) == precedence:
                if operators and precedence == _COMPARISON:
                    self.raise_syntax_error()
                operators.append(operator := self.consume_token().kind)
                # Only ^ associates to the right.
                operands.append(self.parse_binary(min(precedence + 1, _POWER), depth + 1))
                text += [operator if operator in "^/:" else f" {operator} ", operands[-1].text]
            left = _build_node("".join(text), "chain", "", operands, operators)
        return left

    def parse_operand(self, depth: int) -> Expression:
        if self.next_kind not in ("number", "text", "name", "(", *_UNARY_PRECEDENCE):
            self.raise_syntax_error()
        kind, value = self.consume_token()
        if kind == "number":
            return Expression(_format_number(value), "number", value)
        if kind == "text":
            escaped = value[1:-1].replace('"', r"\"")
            return Expression(f'"{escaped}"', "text", value[1:-1])
        if kind == "(":
            inner = self.parse_binary(0, depth + 1)
            self.expect_token(")")
            return _build_node(f"({inner.text})", "parentheses", "", [inner], [])
        if kind != "name":
            operand = self.parse_binary(_UNARY_PRECEDENCE[kind], depth + 1)
            return _build_node(kind + operand.text, "unary", kind, [operand], [])
        if self.next_kind == "(":
            return self.parse_call(value, depth)
        return Expression(value if re.fullmatch(_NAME, value) else f"`{value}`", "name", value)

    def parse_call(self, function: str, depth: int) -> Expression:
        self.expect_token("(")
        arguments, names, text = list[Expression](), [], []
        while self.next_kind != ")":
            if arguments:
                self.expect_token(",")
            name = ""
            if self.next_kind == "name" and self.tokens[self.index + 1].kind == "=":
                name = self.consume_token().value
                self.expect_token("=")
            names.append(name)
            arguments.append(self.parse_binary(0, depth + 1))
            text.append(f"{name} = {arguments[-1].text}" if name else arguments[-1].text)
        self.expect_token(")")
        return _build_node(f"{function}({', '.join(text)})", "call", function, arguments, names)


def _build_node(
    text: str, kind: NodeKind, value: str, operands: list[Expression], labels: list[str]
) -> Expression:
    _check_depth(depth := 1 + max((operand.depth for operand in operands), default=0))
    return Expression(text, kind, value, tuple(operands), tuple(labels), depth)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"The formula nests parentheses, calls and operators past the limit of {MAX_DEPTH} "
            "levels. Compute a column first."
        )


def _format_number(source: str) -> str:
    """As R does: the shorter of the fixed and the scientific form."""
    fixed = np.format_float_positional(float(source), trim="-")
    if source.isdigit() and len(source) > 15:
        return source
    return min(fixed, np.format_float_scientific(float(source), trim="-"), key=len)
