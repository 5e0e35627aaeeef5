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
from dataclasses import asdict
from typing import Any

from anybatch._cli._arguments import at_least
from anybatch._core import BatchError

JSON_VERSION = 1

_BATCH_SIZES = (8, 32, 128)
_SHAPES = (4, 16)
_BEFORE_TRANSFORMS = (
    "Files and annotations hold the sizes before any resize or crop. If the dataset has one, these figures",
    "do not hold for it. Save the sizes that it returns, and give that file to `anybatch plan`:",
    '  ab.save_sizes(ab.find_sizes(dataset, load_all=True), "measured.npz")',
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, many = parser.add_argument, {"type": at_least(1), "nargs": "+", "metavar": "N"}
    add("sizes", help="a CSV or .npy table, a file from save_sizes, a COCO file, or a folder of images")
    add(
        "--columns",
        action="append",
        metavar="A,B",
        help="the CSV columns of one field's axes; repeat for more fields",
    )
    add("--batch-size", **many, help="batch sizes to compare (8 32 128)")  # type: ignore[arg-type]
    add("--budget", **many, help="budgets to compare, in padded elements (one for each batch size)")  # type: ignore[arg-type]
    add("--max-shapes", **many, help="numbers of static shapes to compare (4 16)")  # type: ignore[arg-type]
    add("--multiple-of", type=at_least(1), default=1, metavar="N", help="round padded axes up to a multiple")
    add("--json", action="store_true", help="print JSON instead of text")


def run(options: argparse.Namespace) -> int:
    from anybatch._cli._sizes import read_sizes
    from anybatch._doctor import cost_rows, format_table, planned_cost, printable, random_cost

    sizes, remarks = read_sizes(options.sizes, options.columns)
    costs, plans = [], []
    for plan in _plans(sizes, options):
        name = ", ".join(f"{key}={value:_}" for key, value in plan.items())
        try:
            if plan.keys() == {"batch_size"}:
                costs.append(
                    random_cost(f"{name}, at random", sizes, plan["batch_size"], options.multiple_of)
                )
                plans.append({**plan, "planned": False})
            costs.append(planned_cost(name, sizes, multiple_of=options.multiple_of, **plan))
        except ValueError as error:
            raise BatchError(f"With {name}: {error}") from error
        plans.append({**plan, "planned": True})
    count = len(next(iter(sizes.values())))
    fields = {
        str(name): [(int(axis.min()), int(axis.max())) for axis in own.T] for name, own in sizes.items()
    }
    if options.json:
        rows = [{"options": plan, **asdict(cost)} for plan, cost in zip(plans, costs)]
        content = {"samples": count, "fields": fields, "multiple_of": options.multiple_of, "remarks": remarks}
        print(json.dumps({"version": JSON_VERSION, **content, "plans": rows}))
        return 0
    ranges = [
        f"  {name}: {' x '.join(f'{low}..{high}' for low, high in axes)}" for name, axes in fields.items()
    ]
    lines = [f"{count:,} samples", *ranges, *remarks, "", *format_table(cost_rows(costs), right=(1, 2, 3, 5))]
    if not options.sizes.lower().endswith(".npz"):
        lines += ["", *_BEFORE_TRANSFORMS]
    lines += ["", *_usage(options.multiple_of)]
    print("\n".join(map(printable, lines)))
    return 0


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


def _plans(sizes: dict[Any, Any], options: argparse.Namespace) -> list[dict[str, int]]:
    """What was asked for or, if nothing was, a spread of each."""
    from anybatch._plan import read_table, round_up

    batch_sizes, budgets, shapes = options.batch_size, options.budget, options.max_shapes
    if not batch_sizes and not budgets:
        schema, columns = read_table(sizes)
        batch_sizes = [size for size in _BATCH_SIZES if size < columns.shape[1]] or [columns.shape[1]]
        elements = schema.elements(
            round_up(columns, schema.per_axis(options.multiple_of, "multiple_of", default=1))
        )
        # Room for as many average samples as each batch size, and always for the largest.
        budgets = sorted({_round(max(size * elements.mean(), elements.max(), 1)) for size in batch_sizes})
        if not shapes:
            middle = {"batch_size": batch_sizes[len(batch_sizes) // 2]}
            static = [middle | {"max_shapes": count} for count in _SHAPES]
            return [*({"batch_size": n} for n in batch_sizes), *({"budget": n} for n in budgets), *static]
    limits = [*({"batch_size": n} for n in batch_sizes or ()), *({"budget": n} for n in budgets or ())]
    return [plan for limit in limits for plan in (limit, *(limit | {"max_shapes": n} for n in shapes or ()))]


def _round(budget: float) -> int:
    """Up to two significant digits."""
    unit = 10 ** max(len(str(int(budget))) - 2, 0)
    return int(-(-budget // unit) * unit)
