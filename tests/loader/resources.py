"""What a process holds of shared memory, as Linux reports it."""

from pathlib import Path


def segments(pid="self"):
    """The inodes of the batch buffers that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:anybatch" in line}
