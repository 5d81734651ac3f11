"""Reads bytecode: what it does apart from its positions, and how it uses each variable.

A pattern of instructions that is not known here counts as a read, which errs towards a miss.
"""

import dataclasses
import dis
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Literal

Instruction = tuple[str, object]
Action = Literal["read", "assign", "augment", "assign item"]

_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "local", "FAST": "local"}
_NO_EFFECT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_WRITING_METHODS = {("append",), ("appendleft",), ("extend",), ("add",), ("update",), ("clear",)}


@dataclasses.dataclass(frozen=True, slots=True)
class Use:
    """One use of `variable.a.b`, where `attributes` is ("a", "b")."""

    scope: str  # "global" or "local"; empty if the attributes follow some other expression
    variable: str
    attributes: tuple[str, ...]
    action: Action = "read"

    def of_attribute(self) -> "Use":
        """The same use, as one of `variable.a`."""
        return Use("", self.attributes[0], self.attributes[1:], self.action)


def is_write_only(value: object, uses: Iterable[Use]) -> bool:
    """Whether these uses only write to a value, as to a counter or a log."""
    writers = _WRITING_METHODS if type(value) in (list, dict, set, deque) else ()
    return all(use.action != "read" or use.attributes in writers for use in uses)


def instructions_of(code: CodeType) -> tuple[Instruction, ...]:
    """Return (operation, argument) pairs, which do not depend on line numbers or file names."""
    found: list[Instruction] = []
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").replace("_CHECK", "")
        if name.count("_FAST") == 2:  # two instructions in one
            first, _, second = name.partition("_FAST_")
            found += zip((f"{first}_FAST", second), each.argval, strict=True)
        elif name == "STORE_NAME" and each.argval == "__firstlineno__":
            found.pop()
        elif name not in _NO_EFFECT:
            found.append((name, _argument(code, each)))
    return tuple(found)


def _argument(code: CodeType, instruction: dis.Instruction) -> object:
    if instruction.opcode in dis.hasconst:
        return code.co_consts[instruction.arg or 0]
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr
    is_name = instruction.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree)
    return instruction.argval if is_name else instruction.arg


def uses_in(code: CodeType) -> Iterator[Use]:
    """Yield the uses of variables, also by the functions and comprehensions inside the code."""
    instructions = (*instructions_of(code), *[("", None)] * 3)
    uses: list[Use] = []
    at = 0
    while (operation := instructions[at][0]) != "":
        verb, _, kind = operation.partition("_")
        scope = _SCOPES.get(kind, "")
        name = "" if kind == "CONST" else str(instructions[at][1])
        if verb == "STORE" and kind in ("GLOBAL", "DEREF"):
            if _is_augmenting(instructions[at - 1]) and (load := Use(scope, name, ())) in uses:
                uses.remove(load)
            uses.append(Use(scope, name, (), "assign"))
        elif verb == "LOAD" and kind in ("SUPER_ATTR", "FROM_DICT_OR_GLOBALS"):
            uses.append(Use("global", "super" if kind == "SUPER_ATTR" else name, ()))
        elif (verb == "LOAD" and scope) or operation == "CALL":
            attributes, action = _following(instructions, at + 1)
            uses.append(Use(scope, name, attributes, action))
        at += 1
    yield from uses
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for use in uses_in(inner):
                if use.scope != "local" or use.variable in inner.co_freevars:
                    yield use


def _is_augmenting(instruction: Instruction) -> bool:
    return instruction[0] == "BINARY_OP" and str(instruction[1]).endswith("=")


def _following(instructions: tuple[Instruction, ...], at: int) -> tuple[tuple[str, ...], Action]:
    """Return the attributes that are looked up from `at` on, and what is done with the last."""
    names: list[str] = []
    while instructions[at][0] in ("LOAD_ATTR", "LOAD_METHOD"):
        names.append(str(instructions[at][1]))
        at += 1
    first, second, third = instructions[at : at + 3]
    if first[0] == "STORE_ATTR":
        return (*names, str(first[1])), "assign"
    if first == ("COPY", 1) and second[0] == "LOAD_ATTR":  # x.a += ...
        return (*names, str(second[1])), "augment"
    sets_item = second[0] == "STORE_SUBSCR" or (second[0] == "COPY" and second == third)
    if first[0].startswith("LOAD_") and sets_item:
        return tuple(names), "assign item"  # x[i] = ..., or x[i] += ...
    return tuple(names), "read"
