"""Reporting what a reader cannot stack, with a remedy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anybatch._core import first_few
from anybatch._doctor import CheckContext, Severity
from anybatch._toolkits._heads import BoxFormat
from anybatch._toolkits.configs._edits import ConfigEdit
from anybatch._toolkits.configs._paddledet import _remedies
from anybatch._toolkits.configs._paddledet._reader import BATCH_STEPS, DetSections
from anybatch._toolkits.configs._paddledet._trial import ReaderTrial, read_trial_batches, try_reader
from anybatch._toolkits.configs._size_cause import find_size_cause, unlike_pair
from anybatch._toolkits.configs._split_report import EVALUATION_ADVICE, RUN_ADVICE, Commands

if TYPE_CHECKING:
    from ppdet.data.reader import BaseDataLoader

_MOST_KEYS_NAMED = 8


class ReaderCheck:
    """`given_batch_size` is the one that the caller gave in place of the config's."""

    def __init__(
        self,
        sections: DetSections,
        reader: BaseDataLoader,
        context: CheckContext,
        given_batch_size: int | None,
    ) -> None:
        self._sections = sections
        self._reader = reader
        self._context = context
        self._given_batch_size = given_batch_size
        self._batch_size: int = reader.batch_size
        if given_batch_size and not sections.evaluates:
            self._batch_size = given_batch_size
        self._batches = read_trial_batches(context)

    def run(self) -> Commands:
        """Add the findings to the context. Returns the commands that pad the batches."""
        trial = try_reader(self._reader, [batch[: self._batch_size] for batch in self._batches])
        if trial.error:
            self._report_error(trial)
            return {}
        if trial.ragged_keys:
            return self._report_ragged(trial, "error")
        if self._batch_size == 1:
            with_larger_batches = try_reader(self._reader, self._batches)
            if with_larger_batches.ragged_keys:
                return self._report_ragged(with_larger_batches, "note")
        return {}

    def _report_error(self, trial: ReaderTrial) -> None:
        sections = self._sections
        where = sections.reader_title
        if trial.failed_step is not None:
            step = self._reader._batch_transforms.transforms_cls[trial.failed_step]
            line = sections.config[sections.reader_name][BATCH_STEPS].lines[trial.failed_step]
            where = f"{type(step).__name__} ({line})"
        advice = "Look at what it needs of the steps before it, and of the dataset's data_fields."
        fix = ""
        # On NumPy 2.4, Gt2YoloTarget raises on boxes that PadBox has not padded.
        if BoxFormat.ZERO_BOXES in _remedies.readable_box_formats(sections):
            edit = _remedies.find_edit(sections, self._context.dataset, self._batches, ())
            if edit is not None:
                advice = f"It needs padded boxes, so {edit.instruction}:"
                fix = edit.yaml
        message = f"{where} raised on a batch: {trial.error}"
        self._context.report("raises", "error", (), (), message, advice=advice, fix=fix, seen={})

    def _report_ragged(self, trial: ReaderTrial, severity: Severity) -> Commands:
        context = self._context
        # The image comes first, and then the boxes.
        keys = sorted(trial.ragged_keys, key=lambda key: (key != "image", key != "gt_bbox"))
        path = (keys[0],)
        field = context.all_fields.get(path)
        rows: tuple[int, ...] = ()
        if field:
            rows = unlike_pair(context, field) or ()

        kind = "ragged"
        message = self._ragged_message(keys, severity)
        details = []
        if "image" in keys and rows:
            entries = self._sections.config[self._sections.reader_name].get("sample_transforms")
            cause = find_size_cause(context, rows, self._reader._sample_transforms.transforms_cls, entries)
            if cause is not None:
                kind = cause.kind
                message += f" {cause.explanation}"
                details = cause.details

        advice, fix, commands = self._remedy(keys, severity)
        seen = field.describe if field else lambda row: ""
        context.report(
            kind, severity, path, sorted(rows), message, advice=advice, fix=fix, seen=seen, details=details
        )
        return commands

    def _ragged_message(self, keys: list[str], severity: Severity) -> str:
        sections = self._sections
        names = first_few([repr(key) for key in keys], _MOST_KEYS_NAMED)
        message = f"{sections.reader_title} stacks {names}, whose shapes differ between samples"
        if severity == "error":
            message += f", so a batch of {self._batch_size} fails."
        else:
            message += ". Its batch size of 1 works, and any larger one fails."
        if sections.reader_name == "EvalReader" and sections.dataset_name == "TrainDataset":
            message += " Auto-compression reads TrainDataset through this reader."
        return message

    def _remedy(self, keys: list[str], severity: Severity) -> tuple[str, str, Commands]:
        """The advice, the YAML that goes with it, and the commands."""
        sections = self._sections
        if sections.evaluates and severity == "note":
            return EVALUATION_ADVICE, "", _remedies.batched_evaluation_commands(sections)

        run_advice = ""
        commands: Commands = {}
        if _remedies.run_can_batch(sections, keys):
            commands = _remedies.run_commands(sections, self._given_batch_size)
            run_advice = "Put `anybatch run` in place of `python` in your command, and it pads each batch."
            if commands:
                run_advice = RUN_ADVICE
        edit = _remedies.find_edit(sections, self._context.dataset, self._batches, keys)
        return _join_advice(run_advice, edit), edit.yaml if edit else "", commands


def _join_advice(run_advice: str, edit: ConfigEdit | None) -> str:
    if edit is None:
        return run_advice or "Add steps that give these one shape, as the configs of this model do."
    if run_advice:
        return f"{run_advice} Or {edit.instruction}:"
    return f"{edit.instruction[0].upper()}{edit.instruction[1:]}:"
