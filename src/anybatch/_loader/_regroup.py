"""Grouping samples after they are loaded: for streams, and for sizes that change on every read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from anybatch._collate import Pack
from anybatch._core import BatchError, Path, PathSpec, first_few, format_path, parse_path
from anybatch._loader._caller import Fetched
from anybatch._loader._collate_fn import Collate
from anybatch._loader._layouts import Link
from anybatch._loader._pack_advice import no_packed_field
from anybatch._loader._passes import Share
from anybatch._loader._streams import count_batches
from anybatch._plan import Planner, PlanOptions, StreamBuckets, check_integer, stack_sizes
from anybatch._sizes import Axes, Seen, Survey, elements, look, read_batch, size_of

_BUFFER_SAMPLES = 1024
_BUFFER_ELEMENTS = 1 << 28
_BUFFER_BATCHES = 4
_LARGEST_SIZES = "the largest size that each sample can have after its transforms:\n  sizes=LARGEST_SIZES"


@dataclass(frozen=True, slots=True)
class Loaded:
    index: Hashable
    sample: Any
    seen: dict[Path, Seen]


class Regroup:
    """Picklable, and run in each worker. Both methods yield samples that are ready for `collator`.

    For a dataset with indices, `planner` deals random batches to the ranks. Under a count alone they are
    regrouped one for one, so there are as many of them. A stream then makes full batches up to its last.

    Args:
        count: The length of a dataset with indices.
        reason: Why samples are grouped after loading, for errors to say.
        bucket_by: The fields to group by, in place of all large ones.
    """

    def __init__(
        self,
        collator: Collate,
        options: Mapping[str, Any],
        buffer_size: int | None,
        *,
        count: int | None = None,
        reason: str = "The dataset is a stream",
        bucket_by: Sequence[PathSpec] = (),
    ) -> None:
        options = dict(options)
        impossible = ["max_shapes", "worst_first", "groups", "multiple_of"]
        if not count:
            impossible.append("weights")
        if refused := [name for name in impossible if name in options]:
            fix = f"Leave that out, or give {_LARGEST_SIZES}" if count else "Leave that out."
            raise ValueError(
                f"{reason}, so {first_few(refused)} cannot be planned. {fix}\n"
                "Multiples and static shapes can go in a field's layout, where AXES are those of one sample "
                "that get padded, such as height and width but not channels:\n"
                "  Pad(axes=AXES, multiple_of=MULTIPLE)\n  Pad(axes=AXES, shapes=SHAPES)"
            )
        weights = options.pop("weights", None)
        self.options = PlanOptions(**options)
        self.buffer_size = buffer_size
        if buffer_size is not None:
            self.buffer_size = check_integer("buffer_size", buffer_size, self.options.batch_size or 1)
        self.collator = collator if self.options.pack is None else self._packing(collator)
        self.counted = self.options.budget is None and self.options.pack is None and self.options.mixing != 0
        self.planner: Planner | None = None
        if count:
            same = {name: getattr(self.options, name) for name in ("shuffle", "drop_last", "seed")}
            dealing = PlanOptions(batch_size=self.options.batch_size if self.counted else 1, mixing=1, **same)
            self.planner = Planner(np.ones(count, np.uint8), dealing, weights)
        self._reason, self._bucket_by = reason, bucket_by

    def check_ranks(self, world_size: int) -> None:
        if self.planner is not None and not self.counted and world_size > 1:
            raise ValueError(
                f"{self._reason}, so the ranks would take different numbers of steps and wait for each other "
                f"for ever. Use batch_size with bucket=True, or give {_LARGEST_SIZES}"
            )

    def length(self, dataset: object, *, world_size: int, workers: int = 0) -> int:
        """The number of batches. Raises TypeError where that is not certain."""
        if not self.counted:
            raise TypeError(f"{self._reason}, so the number of batches is not known beforehand.")
        if self.planner is not None:
            return self.planner.steps(world_size)
        size = self.options.batch_size or 1
        return count_batches(dataset, size, drop_last=self.options.drop_last, workers=workers)

    def from_stream(self, samples: Iterable[Any], share: Share, *, full: bool = True) -> Iterator[Fetched]:
        """Batches of one worker's stream. The indices are positions in it.

        Without `full`, a buffer need not hold a whole number of batches, and short ones may come at any time.
        """
        loaded = (self._loaded(position, sample) for position, sample in enumerate(samples))
        unit = self.options.batch_size if self.counted and full else None
        return self._bucket(loaded, share, unit or 1)

    def from_dataset(
        self, dataset: Any, share: Share, *, worker: tuple[int, int] = (0, 1)
    ) -> Iterator[Fetched]:
        """One worker's part of this rank's batches. `worker` is its number and how many there are."""
        assert self.planner is not None
        plan = self.planner.plan(share.epoch, share.world_size, share.seed)
        requests = (plan.indices(step, share.rank) for step in range(worker[0], len(plan.slots), worker[1]))
        batches = (self._read(dataset, indices) for indices in requests)
        if not self.counted:
            yield from self._bucket(chain.from_iterable(batches), share, 1)
            return
        rng = np.random.default_rng([share.seed, share.epoch, worker[0]])
        pool: list[Loaded] = []
        wanted = held = 0
        for batch in chain(batches, [[]]):
            pool += batch
            wanted, held = wanted + bool(batch), held + sum(elements(one.seen) for one in batch)
            if pool and (not batch or self._is_full(len(pool), held)):
                yield from self._regroup(pool, wanted, rng)
                pool, wanted, held = [], 0, 0

    def _read(self, dataset: Any, indices: list[int]) -> list[Loaded]:
        samples = read_batch(dataset, indices)
        if not isinstance(samples, list) or len(samples) != len(indices):
            # Its `__getitems__` gives a finished batch, which cannot be taken apart.
            samples = [dataset[index] for index in indices]
        return list(map(self._loaded, indices, samples))

    def _loaded(self, index: Hashable, sample: Any) -> Loaded:
        seen = look(self.collator, sample, index)
        return Loaded(index, sample, seen or look(Collate(), sample, index))

    def _is_full(self, samples: int, held: int, unit: int = 1) -> bool:
        """Whether a buffer that holds a multiple of `unit` samples can take no more."""
        if samples % unit:
            return False
        if self.buffer_size:
            return samples + unit > self.buffer_size
        least = _BUFFER_BATCHES * (self.options.batch_size or 1)
        return samples >= least and (samples >= _BUFFER_SAMPLES or held >= _BUFFER_ELEMENTS)

    def _settle(self, head: list[Loaded]) -> tuple[dict[Path, Axes], PlanOptions]:
        """The fields to plan over, judged by the first buffer, and the options with their multiples."""
        survey = Survey.of([one.seen for one in head], [one.index for one in head])
        packs = self.options.pack is not None
        fields = survey.choose(minor=packs or self.options.cost is not None, only=Pack if packs else None)
        if self._bucket_by:
            fields = survey.named(self._bucket_by)
        if not fields:
            raise BatchError(
                "The samples hold no arrays, images or lists of numbers to take sizes from. Group them "
                "in the dataset, where SIZE_OF gives the size that a sample will be padded from:\n"
                "  ab.bucket(samples, key=SIZE_OF, batch_size=BATCH_SIZE)"
            )
        if packs:
            return fields, self.options
        links = (
            Link(format_path(p), p, axes, survey.tables[p].shape[1], survey.layout(p))
            for p, axes in fields.items()
        )
        return fields, replace(self.options, multiple_of={link.name: link.multiples() for link in links})

    def _bucket(self, stream: Iterator[Loaded], share: Share, unit: int) -> Iterator[Fetched]:
        head: list[Loaded] = []
        held = 0
        for one in stream:
            head.append(one)
            if self._is_full(len(head), held := held + elements(one.seen), unit):
                break
        if not head:
            return
        fields, options = self._settle(head)
        seed = int(np.random.SeedSequence([share.seed, share.epoch]).generate_state(1)[0])
        room = len(head) + (not self._is_full(len(head), held, unit))
        # Popped, so that the first buffer is not kept alive for the whole pass.
        again = (head.pop(0) for _ in range(len(head)))
        for batch in StreamBuckets(
            chain(again, stream), partial(_size, fields), replace(options, seed=seed), room
        ):
            if not options.drop_last or len(batch) == options.batch_size:
                yield _apart(batch)

    def _regroup(self, pool: list[Loaded], wanted: int, rng: np.random.Generator) -> Iterator[Fetched]:
        fields, options = self._settle(pool)
        planner = Planner(
            stack_sizes([_size(fields, one) for one in pool]), replace(options, mixing=options.mixing or 1)
        )
        batches = planner.batches_of(planner.usable(), rng).split_to(wanted)
        for batch in rng.permutation(wanted).tolist() if options.shuffle else range(wanted):
            yield _apart([pool[at] for at in batches[batch].tolist()])

    def _packing(self, collator: Collate) -> Collate:
        pack, layouts = self.options.pack, dict(collator.layouts or {})
        packed = {given: layout for given, layout in layouts.items() if isinstance(layout, Pack)}
        if not packed:
            raise no_packed_field()
        truncate = self.options.oversize == "truncate"
        for given, layout in packed.items():
            capacity = pack.get(format_path(parse_path(given))) if isinstance(pack, Mapping) else pack
            layouts[given] = replace(layout, length=capacity, rows=self.options.batch_size, truncate=truncate)
        return replace(collator, layouts=layouts)


def _size(fields: Mapping[Path, Axes], one: Loaded) -> dict[Any, tuple[int, ...]]:
    return size_of({path: seen.shape for path, seen in one.seen.items()}, fields, one.index)


def _apart(batch: list[Loaded]) -> Fetched:
    return Fetched([one.sample for one in batch], [one.index for one in batch])
