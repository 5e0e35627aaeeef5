"""The `anybatch` command.

Each name in `COMMANDS` has a module with `add_arguments(parser)` and `run(options)`, whose docstring is its help.
All of them are imported to build the parser, so they import anything heavy inside `run`.

    _run     `anybatch run`
    _doctor  `anybatch doctor`; `_target` loads the dataset that `module:name` stands for
    _plan    `anybatch plan`; `_sizes` reads its input, and `_csv` a CSV file
    _demo    `anybatch demo`; `_demo_data` has its datasets, and `_demo_job` trains and evaluates
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from anybatch import __version__
from anybatch._cli._exit_codes import BAD_INPUT, INTERRUPTED
from anybatch._core import BatchError

COMMANDS = ("run", "doctor", "plan", "demo")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    parser = argparse.ArgumentParser(prog="anybatch", description="Batch samples of any shape.")
    parser.add_argument("--version", action="version", version=f"anybatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}._{name}")
        about = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name may hold characters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.run(options))
    except (BatchError, ModuleNotFoundError, OSError) as error:
        print(f"anybatch {options.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
