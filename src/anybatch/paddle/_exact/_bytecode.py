"""What a function's bytecode shows without running it: the names that it uses, and whether it sets globals."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType

_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]


def is_user_module(module: str | None) -> bool:
    """Whether a module may hold a model's code. Libraries such as PaddleSeg count as the user's."""
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("paddle", "numpy", "anybatch")


def names_in(code: CodeType) -> list[str]:
    """The names of the globals and attributes that it uses, and the strings that it may pass to `getattr`."""
    names: list[str] = []
    for part in _with_inner_functions(code):
        names += part.co_names
        if "getattr" in part.co_names:
            names += [constant for constant in part.co_consts if isinstance(constant, str)]
    return list(dict.fromkeys(names))


def sets_globals(code: CodeType) -> bool:
    for part in _with_inner_functions(code):
        opcodes = part.co_code[::2]
        if _STORE_GLOBAL in opcodes:
            return True
    return False


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)
