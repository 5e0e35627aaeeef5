"""The public collator."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np

from anybatch._backends import FRAMEWORKS
from anybatch._collate import _options as options
from anybatch._collate._batch import Batch
from anybatch._collate._equal import stack_equal
from anybatch._collate._field import Field, Origin
from anybatch._collate._layouts import Layout, source
from anybatch._collate._rules import Hint, Rules
from anybatch._collate._walk import as_samples
from anybatch._errors import BatchError
from anybatch._hosts import Host, current_host
from anybatch._paths import Path
from anybatch._static import Filler

_log = logging.getLogger("anybatch")


class _Frozen(dict[Any, Any]):
    """A dict that refuses changes but, unlike a mapping proxy, pickles."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("A collator's layouts cannot change. Build another Collate.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frozen, (dict(self),)


@dataclass(frozen=True, repr=False, eq=False)
class Collate:
    """Batch a list of samples, or a dict of columns. Pass it to any loader as `collate_fn`.

    Structure is kept. Arrays, images and flat lists of numbers are padded to `[B, ...]`, numbers become
    `[B]`, and everything else stays a list of B entries.

    Args:
        layouts: Another layout for some fields, by path: `"target.boxes"`, `"1.*"`, `""` for the root.
        fill: The fill for every field whose layout gives none.
        with_sizes: Return `(batch, sizes)`. `sizes` maps the path of each padded or packed field to
            `[B, ndim]`, every sample's own shape.
        framework: `"numpy"`, `"torch"`, `"paddle"`, `"tensorflow"` or `"jax"`. By default that of the
            samples' arrays, and NumPy if there are none.
        real: The key for a boolean `[B]` at the root of the batch, False on filler rows.
        skip_none: Leave out samples that are None, and log how many. A key stores that count in the
            batch instead. A batch with no sample left is None.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> samples = [{"image": np.ones((3, 4, 6)), "id": 7}, {"image": np.ones((3, 5, 2)), "id": 8}]
        >>> batch, sizes = ab.Collate(with_sizes=True)(samples)
        >>> batch["image"].shape, batch["id"].tolist(), sizes["image"].tolist()
        ((2, 3, 5, 6), [7, 8], [[3, 4, 6], [3, 5, 2]])
    """

    layouts: Mapping[Any, Layout] | None = None
    _: KW_ONLY
    fill: float | Sequence[float] | str | None = None
    with_sizes: bool = False
    framework: str | None = None
    real: str | None = None
    skip_none: bool | str = False
    _hints: Mapping[Path, Hint] = field(default_factory=dict)
    _rules: Rules = field(init=False)
    _plain: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.layouts is not None and not isinstance(self.layouts, Mapping):
            raise TypeError(
                f"layouts must be a dict of paths and layouts; got {type(self.layouts).__name__}.\n"
                "A loader takes an instance: collate_fn=anybatch.collate, or collate_fn=Collate({...})"
            )
        if self.framework not in (None, *FRAMEWORKS):
            raise ValueError(f"framework must be one of {FRAMEWORKS}; got {self.framework!r}.")
        if self.real is not None:
            options.sibling("real", self.real)
        object.__setattr__(self, "layouts", _Frozen(self.layouts or {}))
        object.__setattr__(self, "fill", None if self.fill is None else options.fill(self.fill))
        object.__setattr__(self, "_rules", Rules(self.layouts or {}, self._hints))
        adds = self.layouts or self.with_sizes or self.real or self.skip_none
        object.__setattr__(self, "_plain", not adds)

    def __repr__(self) -> str:
        given = [f for f in fields(self)[1:] if f.name[0] != "_" and getattr(self, f.name) is not f.default]
        layouts = ", ".join(f"{source(path)}: {layout!r}" for path, layout in (self.layouts or {}).items())
        parts = [f"{{{layouts}}}"] * bool(layouts) + [
            f"{f.name}={source(getattr(self, f.name))}" for f in given
        ]
        return f"Collate({', '.join(parts)})"

    def __call__(self, samples: Iterable[Any] | Mapping[Any, Any]) -> Any:
        host = current_host(self, samples)
        try:
            return host.deliver(self._collate(samples, host))
        except Exception as error:
            return host.fail(error)

    def _collate(self, samples: Iterable[Any] | Mapping[Any, Any], host: Host) -> Any:
        given = as_samples(samples) if isinstance(samples, Mapping) else list(samples)
        # A filler comes alone, and the general path warns of it.
        if self._plain and type(host) is Host and not (host.indices and type(host.indices[0]) is Filler):
            stacked = stack_equal(given, self.framework, self._hints)
            if stacked is not None:
                return stacked
        batch = self._read(given, host.indices)
        if batch is None:
            return None
        batch.plan(self.fill, real=bool(self.real), with_sizes=self.with_sizes)
        extras = (
            {self.skip_none: np.array(len(given) - batch.count)} if isinstance(self.skip_none, str) else {}
        )
        return batch.write(host, self.framework, extras, real=self.real, with_sizes=self.with_sizes)

    def _read(self, samples: list[Any], indices: Sequence[Hashable] | None) -> Batch | None:
        if not samples and not self.skip_none:
            raise BatchError(
                "There are no samples to batch. To get None for such a batch:\n  Collate(skip_none=True)"
            )
        origin = Origin(
            range(len(samples)), indices if indices is not None and len(indices) == len(samples) else None
        )
        gaps = type(None) in set(map(type, samples))
        absent = [at for at, sample in enumerate(samples) if sample is None] if gaps else []
        if absent and not self.skip_none:
            seen = ["None" if sample is None else "" for sample in samples]
            advice = "Leave such samples out:\n  Collate(skip_none=True)"
            raise Field((), samples, None, origin).fault("some are None", seen, advice, odd=True)
        if absent:
            if self.skip_none is True or len(absent) == len(samples):
                _log.warning(
                    "Skipped %d of %d samples that are None: %s",
                    len(absent),
                    len(samples),
                    origin.name(absent),
                )
            present = [at for at, sample in enumerate(samples) if sample is not None]
            origin = Origin(present, origin.indices and [origin.indices[at] for at in present])
            samples = [samples[at] for at in present]
        return Batch(samples, self._rules, origin) if samples else None


collate = Collate()
