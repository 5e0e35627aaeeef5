"""Run a script as Python would, and pad the batches that it cannot stack.

examples:
  anybatch run tools/train.py --config my.yml
  anybatch run --eval-batch-size 8 tools/val.py --config my.yml
  anybatch run --fill label=255 --bucket train.py
  anybatch run -m paddle.distributed.launch tools/train.py --config my.yml
  anybatch run torchrun --nproc-per-node 2 train.py

Options for anybatch go before the script. The exit status is the script's.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys

from anybatch._cli._arguments import at_least
from anybatch._core import BatchError
from anybatch._patching import PatchOptions
from anybatch._run import environment_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "anybatch run [options] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    add = parser.add_argument
    add(
        "--eval-batch-size",
        type=at_least(1),
        metavar="N",
        help="evaluate a toolkit's model on N images at once",
    )
    add(
        "--multiple-of", type=at_least(1), metavar="N", help="round the sides of a toolkit's padded images up"
    )
    add(
        "--calibration-size",
        type=at_least(1),
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="the size of PaddleDetection's calibration batches",
    )
    add(
        "--fill",
        type=_fill,
        action="append",
        default=[],
        metavar="[FIELD=]VALUE",
        help="what the framework's own loader pads with, in every field or in one; may be repeated",
    )
    add(
        "--layouts",
        metavar="DICT",
        help="layouts for the framework's own loader, such as '{\"boxes\": Keep()}'",
    )
    add("--bucket", action="store_true", help="group samples of similar size, in loaders that shuffle")
    add("-u", dest="unbuffered", action="store_true", help="unbuffered output, as `python -u` gives")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add(
        "script",
        nargs=argparse.REMAINDER,
        help="a Python script, or a command such as torchrun; its arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    command = _command(arguments.module, arguments.script)
    environment = environment_for(_options(arguments))
    if arguments.unbuffered:
        environment["PYTHONUNBUFFERED"] = "1"
    if os.name != "nt":
        os.execve(command[0], command, environment)
    # On Windows, `exec` would return to the shell at once.
    return subprocess.call(command, env=environment)


def _command(module: list[str] | None, script: list[str]) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *script]
    if script[:1] == ["--"]:
        script = script[1:]
    if not script:
        raise BatchError("Name the script to run:\n  anybatch run train.py --config my.yml")
    name, *rest = script
    program = shutil.which(name)
    if program is None or name.endswith(".py"):
        return [sys.executable, *script]
    return [program, *rest]


def _fill(text: str) -> tuple[str | None, float | str]:
    field, equals, value = text.rpartition("=")
    if value == "edge":
        return field if equals else None, value
    try:
        number = int(value) if value.lstrip("+-").isdigit() else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number or FIELD=NUMBER, such as label=255; got {text}"
        ) from None
    return field if equals else None, number


def _options(arguments: argparse.Namespace) -> PatchOptions:
    fills = dict(arguments.fill)
    fill = fills.pop(None, None)
    source = None
    if fills or arguments.layouts is not None:
        source = _layouts_source(arguments.layouts, fills)
    return PatchOptions(
        layouts=source,
        fill=fill,
        bucket=arguments.bucket,
        multiple_of=arguments.multiple_of,
        eval_batch_size=arguments.eval_batch_size,
        calibration_size=arguments.calibration_size,
    )


def _layouts_source(written: str | None, fills: dict[str, float | str]) -> str:
    """One dict for `--layouts` and `--fill`, checked now and not in the middle of the script."""
    from anybatch._collate import Pad
    from anybatch._loader import Collate

    try:
        layouts = PatchOptions(layouts=written).read_layouts()
        for field, fill in fills.items():
            if field in layouts:
                raise ValueError(f"{field!r} has a layout, so its fill belongs there and not in --fill.")
            layouts[field] = Pad(fill=fill)
        Collate(layouts)
    except (TypeError, ValueError) as error:
        raise BatchError(f"--layouts: {error}") from error
    return repr(layouts)
