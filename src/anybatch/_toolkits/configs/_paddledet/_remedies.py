"""What makes a reader's batches stack: a change to the config that suits the model, or `anybatch run`."""

from __future__ import annotations

from collections.abc import Sequence

from anybatch._toolkits._heads import BoxFormat, box_format_for, class_names, is_ground_truth, reads_pad_mask
from anybatch._toolkits.configs._edits import ConfigEdit, TransformEntry, add_steps, set_key
from anybatch._toolkits.configs._paddledet._reader import (
    BATCH_STEPS,
    DetSections,
    IsolatedSamples,
    build_reader,
)
from anybatch._toolkits.configs._paddledet._trial import TrialBatches, try_reader
from anybatch._toolkits.configs._split_report import EVAL_BATCH_SIZE, Commands
from anybatch._toolkits.configs._toolkit import run_command, script_path
from anybatch._toolkits.configs._yaml import YamlMapping

_PAD_BATCH: TransformEntry = {"PadBatch": {"pad_to_stride": 32}}
_PAD_MASK_BATCH: TransformEntry = {"PadMaskBatch": {"pad_to_stride": 32, "return_pad_mask": True}}
_EVALUATE = "Evaluate the config's `weights`."


def find_edit(
    sections: DetSections, samples: IsolatedSamples, batches: TrialBatches, ragged_keys: Sequence[str]
) -> ConfigEdit | None:
    """The first change that suits the model and lets the trial batches stack."""
    box_formats: list[BoxFormat | None] = [*readable_box_formats(sections)]
    image_steps = []
    if "image" in ragged_keys:
        if sections.evaluates:
            # Padding would change the detections, and so the score.
            return set_key(sections.config, sections.reader_name, "batch_size", 1)
        image_step = _image_padding_step(sections)
        if image_step is None:
            return None
        image_steps.append(image_step)
        # Padding the images may be enough.
        box_formats.insert(0, None)

    steps = sections.reader_arguments.get(BATCH_STEPS) or []
    position = _position_before_targets(steps)
    for box_format in box_formats:
        new_steps = [*image_steps, *_box_steps(box_format, samples)]
        as_lists = box_format is BoxFormat.LISTS
        changes: dict[str, object] = {BATCH_STEPS: [*steps[:position], *new_steps, *steps[position:]]}
        if as_lists:
            changes["collate_batch"] = False
        if try_reader(build_reader(sections, **changes), batches).stacks:
            return _describe_edit(sections, position, new_steps, as_lists=as_lists)
    return None


def _position_before_targets(steps: Sequence[TransformEntry]) -> int:
    """Targets are made from the padded image and boxes, so new steps come before the first `Gt2...` transform."""
    for position, step in enumerate(steps):
        if any(name.startswith("Gt2") for name in step):
            return position
    return len(steps)


def _box_steps(box_format: BoxFormat | None, samples: IsolatedSamples) -> list[TransformEntry]:
    if box_format is None or box_format is BoxFormat.LISTS:
        return []
    if box_format is BoxFormat.ZERO_BOXES:
        # PadBox cuts off the boxes beyond its number.
        return [{box_format.value: {"num_max_boxes": samples.most_boxes()}}]
    return [{box_format.value: {}}]


def _describe_edit(
    sections: DetSections, position: int, new_steps: list[TransformEntry], *, as_lists: bool
) -> ConfigEdit:
    to_lists = set_key(sections.config, sections.reader_name, "collate_batch", False)
    if as_lists and not new_steps:
        return to_lists
    addition = add_steps(sections.config, sections.reader_name, BATCH_STEPS, position, *new_steps)
    if any(BoxFormat.ZERO_BOXES.value in step for step in new_steps):
        limit = "PadBox drops boxes beyond num_max_boxes, so raise that if you add images with more"
        addition = ConfigEdit(f"{addition.instruction} ({limit})", addition.yaml)
    if not as_lists:
        return addition
    return ConfigEdit(
        f"set `{to_lists.yaml}` in {sections.reader_name}, and {addition.instruction}", addition.yaml
    )


def readable_box_formats(sections: DetSections) -> list[BoxFormat]:
    """The formats of ground truth that the code after the reader can take, the likeliest first."""
    classes = _model_classes(sections.config)
    if sections.reader_name == "TrainReader" and classes:
        box_format = box_format_for(classes)
        return [] if box_format is None else [box_format]
    # The two-stage detectors take a list of each image's ground truth, and most others padded arrays.
    formats = []
    if "RCNN" not in str(sections.config.get("architecture")):
        formats.append(BoxFormat.MASKED)
    if not sections.calibrates:
        formats.append(BoxFormat.LISTS)
    return formats


def _image_padding_step(sections: DetSections) -> TransformEntry | None:
    """None if the boxes are fractions of their image, which padding would move."""
    if reads_pad_mask(_model_classes(sections.config)):
        return _PAD_MASK_BATCH
    for key in ("sample_transforms", BATCH_STEPS):
        if any("NormalizeBox" in step for step in sections.reader_arguments.get(key) or []):
            return None
    return _PAD_BATCH


def _model_classes(config: YamlMapping) -> list[str]:
    """The classes of the model's parts, if the config has a model."""
    architecture = config.get("architecture")
    if isinstance(architecture, str) and isinstance(config.get(architecture), YamlMapping):
        return class_names(config[architecture])
    return []


def run_can_batch(sections: DetSections, ragged_keys: Sequence[str]) -> bool:
    """Whether `anybatch run` can batch these keys. It does not guess at what a model reads."""
    if sections.reader_name != "TrainReader":
        return True
    if "image" in ragged_keys and _image_padding_step(sections) is None:
        return False
    return bool(readable_box_formats(sections)) or not any(map(is_ground_truth, ragged_keys))


def run_commands(sections: DetSections, batch_size: int | None) -> Commands:
    """`batch_size` is the one that the caller gave in place of the config's."""
    if sections.is_compression:
        return {"Compress.": run_command("run.py", "--config_path", sections.file)}
    if sections.calibrates:
        return {}  # The script takes another config, which names this one.
    if sections.evaluates:
        return {_EVALUATE: run_command(script_path("eval.py"), "-c", sections.file)}
    arguments = [script_path("train.py"), "-c", sections.file]
    if batch_size:
        arguments += ["-o", f"TrainReader.batch_size={batch_size}"]
    return {"Train.": run_command(*arguments)}


def batched_evaluation_commands(sections: DetSections) -> Commands:
    arguments = ["--eval-batch-size", EVAL_BATCH_SIZE, script_path("eval.py"), "-c", sections.file]
    return {_EVALUATE: run_command(*arguments)}
