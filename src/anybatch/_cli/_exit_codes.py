"""The exit codes of the `anybatch` command, other than 0."""

FOUND_PROBLEMS = 1
BAD_INPUT = 2
INTERRUPTED = 130
