"""Speed and memory, measured against real peers. `python -m benchmarks` regenerates docs/benchmarks.md."""
