"""The doctor for a PaddleDetection config. Each dataset is read through the reader that its script pairs it with.

Whether ragged ground truth breaks a batch depends on the reader's batch transforms, of which there are many. So none
is known by name. Samples of different shapes are put through the reader's own batch transforms and collator, and
whatever evens them out counts: `PadGT`, `collate_batch: false`, `Gt2YoloTarget` or a user's own step.

A change to the config is suggested only if it passes the same trial. That a batch stacks does not show that the model
can read it, so a change to TrainReader also has the form that the model's head takes (`_toolkits._heads`). For a head
that we do not know, there is no suggestion.

    _split      the steps for one dataset               _trial      puts batches through a reader
    _reader     builds the reader and the dataset       _batches    reports what does not stack
                                                        _remedies   the config change or command that helps
"""

from anybatch._toolkits.configs._paddledet._split import SPLITS, split_jobs

__all__ = ["SPLITS", "split_jobs"]
