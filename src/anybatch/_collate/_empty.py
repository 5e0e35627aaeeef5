"""Fields that are empty in a whole batch, and so do not show their own dtype."""

from typing import Any

from anybatch._collate._field import Field
from anybatch._collate._kinds import describe, kind_of
from anybatch._collate._layouts import Blank, Drop, Keep, Pad
from anybatch._collate._walk import Walk

_DTYPE = Blank("DTYPE", 'the dtype that it has in other batches, such as "int64" or "float32"')


def require_dtypes(walk: Walk) -> None:
    """Ask for the dtype of such a field, where no other sample could be read to learn it."""
    for field in walk.fields:
        if not all(map(_shows_nothing, field.values)):
            continue
        layout = walk.rules.layout(field.path)
        if layout is None:
            if any(kind_of(value) == "list" for value in field.values):
                raise _unknown_dtype(field, Pad())
        elif not isinstance(layout, (Keep, Drop)) and getattr(layout, "dtype", None) is None:
            raise _unknown_dtype(field, layout)


def _shows_nothing(value: object) -> bool:
    return kind_of(value) == "absent" or (isinstance(value, list) and not value)


def _unknown_dtype(field: Field, layout: Any) -> Exception:
    problem = "it is empty in this whole batch, and no other sample could be read to learn its dtype"
    advice = (
        f"Name its dtype:\n{field.fix(layout, dtype=_DTYPE)}\n{_DTYPE.explained()}\n"
        f"Or keep it as a list:\n{field.fix(Keep())}"
    )
    return field.fault(problem, list(map(describe, field.values)), advice)
