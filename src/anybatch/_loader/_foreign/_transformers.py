"""The Hugging Face Trainer (transformers 5.27; tests/trainers)."""

from anybatch._loader._foreign._stack import running_methods


def refuse_gathered_evaluation() -> None:
    """Call this on several ranks. The Trainer gathers each step's results as tensors of one size."""
    if any(name == "evaluation_loop" for name, _ in running_methods("transformers")):
        raise ValueError(
            "The Trainer evaluates on several ranks only if their batches have one size, and planned batches "
            "do not. Leave get_eval_dataloader and get_test_dataloader as they are, and give the collator:\n"
            "  Trainer(..., data_collator=anybatch.Collate({...}, framework='torch'))"
        )
