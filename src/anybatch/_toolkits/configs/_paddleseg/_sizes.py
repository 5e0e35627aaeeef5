"""Reporting images that the transforms leave at different sizes, with the commands that pad them."""

from __future__ import annotations

from collections.abc import Sequence

from anybatch._doctor import CheckContext, Severity
from anybatch._toolkits.configs._edits import ConfigEdit, add_steps
from anybatch._toolkits.configs._paddleseg._dataset import SegSection, transforms_of
from anybatch._toolkits.configs._paddleseg._labels import WHITE, LabelledSamples
from anybatch._toolkits.configs._size_cause import SizeCause, find_size_cause, unlike_pair
from anybatch._toolkits.configs._split_report import EVAL_BATCH_SIZE, EVALUATION_ADVICE, RUN_ADVICE, Commands
from anybatch._toolkits.configs._toolkit import run_command, script_path

_IMAGE = ("img",)
_FEW_SAMPLES = 32
"""So few may all have one size by chance, although a transform resizes at random."""


def check_sizes(section: SegSection, samples: CheckContext, batch_size: int | None) -> Commands:
    """`batch_size` is the one that the caller gave in place of the config's."""
    image = samples.all_fields.get(_IMAGE)
    if image is None or samples.faulty.all():
        return {}
    pair = unlike_pair(samples, image)
    if section.name != "train_dataset":
        return {} if pair is None else _report_for_evaluation(section, samples, pair)
    if pair is None and samples.count > _FEW_SAMPLES:
        return {}

    rows = pair or (int(samples.faulty.argmin()),)
    transforms = transforms_of(samples.dataset.dataset)
    cause = find_size_cause(samples, rows, transforms, section.content.get("transforms"))
    if pair is None and cause is None:
        return {}
    _report_for_training(section, samples, rows, cause, batch_size or section.config.get("batch_size", 1))
    arguments = [script_path("train.py"), "--config", section.file]
    if batch_size:
        arguments += ["--batch_size", str(batch_size)]
    return {"Train.": run_command(*arguments)}


def _report_for_evaluation(section: SegSection, samples: CheckContext, rows: Sequence[int]) -> Commands:
    message = "'img' differs in size. That is no fault, since PaddleSeg evaluates one image at a time."
    samples.report("ragged", "note", _IMAGE, sorted(rows), message, advice=EVALUATION_ADVICE)
    weights = "output/best_model/model.pdparams"
    arguments = [script_path("val.py"), "--config", section.file, "--model_path", weights]
    command = run_command("--eval-batch-size", EVAL_BATCH_SIZE, *arguments)
    return {"Evaluate. Put in the path of your weights.": command}


def _report_for_training(
    section: SegSection, samples: CheckContext, rows: Sequence[int], cause: SizeCause | None, batch_size: int
) -> None:
    severity: Severity = "error"
    message = f"'img' and 'label' differ in size, so a batch of {batch_size} cannot be stacked."
    if batch_size == 1:
        severity = "note"
        message = "'img' and 'label' differ in size. Batch size 1 trains, and any larger one fails."
    if cause is None:
        samples.report("ragged", severity, _IMAGE, sorted(rows), message, advice=RUN_ADVICE)
        return
    crop = _add_crop(section, cause, samples.dataset)
    samples.report(
        cause.kind,
        severity,
        _IMAGE,
        sorted(rows),
        f"{message} {cause.explanation}",
        advice=f"{RUN_ADVICE} Or crop to one size, such as this one from your data: {crop.instruction}:",
        fix=crop.yaml,
        details=cause.details,
    )


def _add_crop(section: SegSection, cause: SizeCause, labelled: LabelledSamples) -> ConfigEdit:
    height, width = cause.size
    step: dict[str, object] = {"type": "RandomPaddingCrop", "crop_size": [width, height]}
    position = cause.last_resize + 1
    earlier_steps = transforms_of(labelled.dataset)[:position]
    if any(type(earlier).__name__ == "Normalize" for earlier in earlier_steps):
        step["im_padding_value"] = 0
    if labelled.ignore_index != WHITE:
        step["label_padding_value"] = labelled.ignore_index
    return add_steps(section.config, section.name, "transforms", position, step)
