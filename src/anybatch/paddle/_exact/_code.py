"""What the code of a model's function says, without running it."""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_LONGEST_COMPARISON = 12
"""Instructions, as in `type(inputs["image"]) in (list, paddle.Tensor)`."""


def is_the_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("paddle", "numpy", "anybatch")


def names_in(code: CodeType) -> list[str]:
    """Of globals and of attributes, with the strings that `getattr` may be given."""
    names: dict[str, None] = {}
    for part in _with_inner_functions(code):
        names.update(dict.fromkeys(part.co_names))
        if "getattr" in part.co_names:
            names.update(dict.fromkeys(own for own in part.co_consts if isinstance(own, str)))
    return list(names)


def sets_globals(code: CodeType) -> bool:
    return any(_STORE_GLOBAL in part.co_code[::2] for part in _with_inner_functions(code))


@lru_cache(maxsize=4096)
def compares_type_with_tensor(code: CodeType) -> bool:
    """Whether it has a test like `type(x) is paddle.Tensor`, which no value of a program can pass."""
    for part in _with_inner_functions(code):
        if "type" not in part.co_names or "Tensor" not in part.co_names:
            continue
        instructions = list(dis.get_instructions(part))
        for end, instruction in enumerate(instructions):
            if instruction.opname not in _COMPARISONS:
                continue
            before = instructions[max(end - _LONGEST_COMPARISON, 0) : end]
            loaded = [(own.opname, own.argval) for own in before]
            if ("LOAD_GLOBAL", "type") in loaded and any(name == "Tensor" for _, name in loaded):
                return True
    return False


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)
