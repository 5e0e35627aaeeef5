"""Compare batch sizes, budgets and numbers of shapes on a table of sizes.

examples:
  anybatch plan sizes.csv
  anybatch plan sizes.csv --columns height,width --batch-size 8 32 --multiple-of 32
  anybatch plan instances.json --budget 4e6 8e6 --max-shapes 4 16
  anybatch plan photos/
"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import asdict
from typing import TypeAlias

from anybatch._cli._arguments import at_least
from anybatch._core import BatchError
from anybatch._doctor import Cost, SizeTables, format_costs, planned_cost, printable, random_cost

JSON_VERSION = 1

_SamplerOptions: TypeAlias = dict[str, int]
"""One way of batching, as `BatchSampler` takes it: `batch_size` or `budget`, and perhaps `max_shapes`."""

_BATCH_SIZES = (8, 32, 128)
_SHAPES = (4, 16)
_BEFORE_TRANSFORMS = (
    "Files and annotations hold the sizes before any resize or crop. If the dataset has one, these figures",
    "do not hold for it. Save the sizes that it returns, and give that file to `anybatch plan`:",
    '  ab.save_sizes(ab.find_sizes(dataset, load_all=True), "measured.npz")',
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sizes", help="a CSV or .npy table, a file from save_sizes, a COCO file, or a folder of images")
    add(
        "--columns",
        action="append",
        metavar="A,B",
        help="the CSV columns of one field's axes; repeat for more fields",
    )
    for flag, description in (
        ("--batch-size", "batch sizes to compare (8 32 128)"),
        ("--budget", "budgets to compare, in padded elements (one for each batch size)"),
        ("--max-shapes", "numbers of static shapes to compare (4 16)"),
    ):
        add(flag, type=at_least(1), nargs="+", metavar="N", help=description)
    add("--multiple-of", type=at_least(1), default=1, metavar="N", help="round padded axes up to a multiple")
    add("--json", action="store_true", help="print JSON instead of text")


def run(options: argparse.Namespace) -> int:
    from anybatch._cli._sizes import read_sizes

    sizes, remarks = read_sizes(options.sizes, options.columns)
    rows = []
    for plan in _plans(sizes, options):
        rows += _measure(sizes, plan, options.multiple_of)
    count = len(next(iter(sizes.values())))
    extents = {}
    for name, table in sizes.items():
        extents[str(name)] = list(zip(table.min(axis=0).tolist(), table.max(axis=0).tolist()))

    if options.json:
        content = {
            "version": JSON_VERSION,
            "samples": count,
            "fields": extents,
            "multiple_of": options.multiple_of,
            "remarks": remarks,
            "plans": [{"options": plan, **asdict(cost)} for plan, cost in rows],
        }
        print(json.dumps(content))
        return 0
    lines = [f"{count:,} samples"]
    for name, extent in extents.items():
        ranges = " x ".join(f"{low}..{high}" for low, high in extent)
        lines.append(f"  {name}: {ranges}")
    lines += [*remarks, "", *format_costs([cost for _, cost in rows])]
    if not options.sizes.lower().endswith(".npz"):
        lines += ["", *_BEFORE_TRANSFORMS]
    lines += ["", *_usage(options.multiple_of)]
    print("\n".join(map(printable, lines)))
    return 0


def _measure(
    sizes: SizeTables, plan: _SamplerOptions, multiple_of: int
) -> list[tuple[_SamplerOptions, Cost]]:
    """The rows of the output for one plan. A plain batch size is also shown with random batches."""
    name = ", ".join(f"{key}={value:_}" for key, value in plan.items())
    rows = []
    try:
        if plan.keys() == {"batch_size"}:
            cost = random_cost(f"{name}, at random", sizes, plan["batch_size"], multiple_of)
            rows.append(({**plan, "planned": False}, cost))
        cost = planned_cost(name, sizes, multiple_of=multiple_of, **plan)
        rows.append(({**plan, "planned": True}, cost))
    except ValueError as error:
        raise BatchError(f"With {name}: {error}") from error
    return rows


def _usage(multiple_of: int) -> list[str]:
    """How to get a row's batches in a program."""
    options = "OPTIONS"
    if multiple_of > 1:
        options += f", multiple_of={multiple_of}"
    return [
        "A planned row is named by its OPTIONS. Pass them with these sizes, in the order of the dataset:",
        f"  ab.BatchSampler(sizes, {options})",
        f"  DataLoader(dataset, sizes=sizes, shuffle=True, {options})  # anybatch's",
    ]


def _plans(sizes: SizeTables, options: argparse.Namespace) -> list[_SamplerOptions]:
    """What was asked for or, if nothing was, a spread of each."""
    batch_sizes = options.batch_size or []
    budgets = options.budget or []
    uses_defaults = not batch_sizes and not budgets
    if uses_defaults:
        batch_sizes, budgets = _default_limits(sizes, options.multiple_of)
    limits = [{"batch_size": size} for size in batch_sizes]
    limits += [{"budget": budget} for budget in budgets]
    plans = []
    for limit in limits:
        plans.append(limit)
        plans += [{**limit, "max_shapes": count} for count in options.max_shapes or ()]
    if uses_defaults and not options.max_shapes:
        middle = batch_sizes[len(batch_sizes) // 2]
        plans += [{"batch_size": middle, "max_shapes": count} for count in _SHAPES]
    return plans


def _default_limits(sizes: SizeTables, multiple_of: int) -> tuple[list[int], list[int]]:
    """The batch sizes that suit the dataset's length, and a budget to match each."""
    from anybatch._plan import read_size_table, round_up_sizes

    schema, columns = read_size_table(sizes)
    count = columns.shape[1]
    batch_sizes = [size for size in _BATCH_SIZES if size < count] or [count]
    elements = schema.elements(
        round_up_sizes(columns, schema.per_axis(multiple_of, "multiple_of", default=1))
    )
    # Room for as many average samples as each batch size, and always for the largest.
    budgets = {_round_budget(max(size * elements.mean(), elements.max(), 1)) for size in batch_sizes}
    return batch_sizes, sorted(budgets)


def _round_budget(budget: float) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(len(str(int(budget))) - 2, 0)
    return math.ceil(budget / unit) * unit
