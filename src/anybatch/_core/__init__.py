"""What every package needs: errors, paths, the tree walker, dtypes, and how a model is called.

Only the errors load at once. The rest waits for its first use, since `import anybatch` must not import NumPy.
"""

from typing import TYPE_CHECKING

from anybatch._core._errors import (
    BatchError,
    BatchWarning,
    WorkerTraceback,
    first_few,
    import_optional,
    newer_format,
    worker_died,
)
from anybatch._core._lazy import lazy_exports

if TYPE_CHECKING:
    from anybatch._core._dtypes import (
        Array,
        cast_exactly,
        decode_raw,
        dtype_kind,
        dtype_name,
        holds_every,
        is_raw_dtype,
        storage_dtype,
    )
    from anybatch._core._models import (
        InputSelector,
        argument_binder,
        evaluating,
        forward_of,
        owner_of,
        read_inputs,
        signature_of,
        uncompiled,
    )
    from anybatch._core._paths import (
        WILDCARD,
        Path,
        PathSpec,
        format_path,
        nearest_path,
        parse_path,
        path_matches,
    )
    from anybatch._core._random import preserved_random_state
    from anybatch._core._static import Filler, Shapes
    from anybatch._core._tree import (
        BATCH_WALKER,
        MAX_DEPTH,
        Children,
        Tree,
        TreeWalker,
        check_depth,
        children,
        get_field,
        is_dataclass,
        is_namedtuple,
        is_number,
        is_sequence,
        leaves,
        map_leaves,
        no_such_path,
        rebuild,
        replace_field,
    )

__all__ = [
    "BATCH_WALKER",
    "MAX_DEPTH",
    "WILDCARD",
    "Array",
    "BatchError",
    "BatchWarning",
    "Children",
    "Filler",
    "InputSelector",
    "Path",
    "PathSpec",
    "Shapes",
    "Tree",
    "TreeWalker",
    "WorkerTraceback",
    "argument_binder",
    "cast_exactly",
    "check_depth",
    "children",
    "decode_raw",
    "dtype_kind",
    "dtype_name",
    "evaluating",
    "first_few",
    "format_path",
    "forward_of",
    "get_field",
    "holds_every",
    "import_optional",
    "is_dataclass",
    "is_namedtuple",
    "is_number",
    "is_raw_dtype",
    "is_sequence",
    "lazy_exports",
    "leaves",
    "map_leaves",
    "nearest_path",
    "newer_format",
    "no_such_path",
    "owner_of",
    "parse_path",
    "path_matches",
    "preserved_random_state",
    "read_inputs",
    "rebuild",
    "replace_field",
    "signature_of",
    "storage_dtype",
    "uncompiled",
    "worker_died",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_dtypes": "Array cast_exactly decode_raw dtype_kind dtype_name holds_every is_raw_dtype "
            "storage_dtype",
            "_models": "InputSelector argument_binder evaluating forward_of owner_of read_inputs signature_of"
            " uncompiled",
            "_paths": "Path PathSpec WILDCARD format_path nearest_path parse_path path_matches",
            "_random": "preserved_random_state",
            "_static": "Filler Shapes",
            "_tree": "BATCH_WALKER Children Tree TreeWalker "
            "MAX_DEPTH check_depth children get_field is_dataclass is_namedtuple is_number "
            "is_sequence leaves map_leaves no_such_path rebuild replace_field",
        },
    )
