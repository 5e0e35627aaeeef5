"""The result of `check_padding`, and its advice."""

from dataclasses import dataclass

from anybatch._core import InputSelector

CAUSES = {
    "content": "the padding's content. The difference starts with the values there, not with their number.",
    "amount": "the padding's amount. The result moves with the padded size, so no fill removes it.",
    "batch": "the other samples in the batch, not the padding. Something takes statistics over the batch.",
    "random": "not the padding. Two runs of one sample differ, so turn off dropout and other noise.",
}


@dataclass(frozen=True)
class Leak:
    """What `check_padding` found. Print it, or read its attributes.

    Attributes:
        ok: Whether every output of the padded batch equals that of its sample alone.
        error: The largest difference in an output, as a share of that output's largest magnitude.
        sample: The position of the sample with that difference.
        cause: `"amount"` if more padding moves the result, `"content"` if only other values in the padding do,
            `"batch"` if the other samples do, `"random"` if two runs of one sample differ, or None if `ok`.
        module: The name of the first module that differs, `""` for the model's own code, or None if not known.
            Code between two modules counts as their parent's.
        module_error: The difference there, measured as `error` is.
    """

    ok: bool
    error: float
    sample: int
    cause: str | None = None
    module: str | None = None
    module_error: float | None = None
    _text: str = ""

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def exact_advice(framework: str | None, inputs: InputSelector, *, has_exact: bool = True) -> str:
    """How to get the results of batch size 1. Without a framework, only batches of equal shapes give them."""
    if framework in (None, "numpy"):
        return (
            "Batch equal shapes only, given the sizes after any resize:\n"
            "  ab.BatchSampler(sizes, batch_size=16, mixing=0)"
        )
    lines = ["Run it exactly:"]
    if has_exact:
        lines.append(f"anybatch.{framework}.exact(model)(batch, sizes)")
    if inputs is None:
        lines.append(f"anybatch.{framework}.predict(model, samples)")
    else:
        given = "THE_SAME_FUNCTION" if callable(inputs) else repr(inputs)
        lines.append(f"anybatch.{framework}.predict(model, samples, inputs={given})")
    return "\n  ".join(lines)
