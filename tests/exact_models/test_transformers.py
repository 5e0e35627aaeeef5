"""Transformers, PEFT and Sentence Transformers as their users call them: through the collator, against the loop."""

import copy

import pytest

import anybatch as ab
from anybatch.torch import predict
from tests.exact.loop import assert_close, exact, torch
from tests.support import need

transformers = need("transformers")
from benchmarks import _transformers_cases as cases  # noqa: E402
from benchmarks._exact_check import TOLERANCE, gradient_errors, output_errors  # noqa: E402

LAYOUTS = {"input_ids": ab.Pad(fill=1, mask="attention_mask"), "labels": ab.Pad(fill=-100)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def unmasked(make_sample):
    """Four samples of unequal lengths. The collator makes their attention mask."""
    samples = [make_sample(row) for row in range(4)]
    for sample in samples:
        del sample["attention_mask"]
    return samples


def collate(samples):
    """The keyword arguments for a call of `exact`."""
    layouts = {name: LAYOUTS[name] for name, value in samples[0].items() if value.ndim}
    batch, sizes = ab.Collate(layouts, with_sizes=True)(samples)
    return {**batch, "sizes": sizes}


def loop(model, samples):
    return [model(**{name: value[None] for name, value in sample.items()}) for sample in samples]


def assert_same(model, found, expected):
    """Every output, with the tensors inside a cache, and every parameter's gradient."""
    errors = output_errors(found, expected) | gradient_errors(model, found, expected)
    assert {path: error for path, error in errors.items() if error > TOLERANCE} == {}


def assert_batched_and_exact(model, samples):
    assert_same(model, exact(model, strict=True).per_sample(**collate(samples)), loop(model, samples))


def assert_same_weights(found, expected):
    assert list(found.state_dict()) == list(expected.state_dict())
    for ours, theirs in zip(found.parameters(), expected.parameters()):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_decoder_runs_batched_with_its_default_cache(name):
    model = cases.build(name)
    assert_batched_and_exact(model, unmasked(cases.text))
    assert model.config.use_cache


@torch.no_grad()
def test_each_sample_goes_on_decoding_from_its_own_cache():
    model, samples = cases.build("LlamaForCausalLM"), unmasked(cases.text)
    outputs = exact(model, strict=True).per_sample(**collate(samples))
    token = torch.tensor([[7]])
    for sample, output in zip(samples, outputs, strict=True):
        prompt = sample["input_ids"][None]
        assert output.cache.get_seq_length() == prompt.shape[1]
        step = model(token, cache=output.cache)
        assert_close(step.logits[:, -1], model(torch.cat([prompt, token], 1)).logits[:, -1])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Transformers reads the address of its input there")
def test_a_mixture_of_experts_runs_batched():
    assert_batched_and_exact(cases.build("MixtralForCausalLM"), unmasked(cases.language))


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_transformers_builds_and_runs_models_as_before_after_a_call():
    activations = need("transformers.activations").ACT2FN
    table, samples = dict(dict.items(activations)), unmasked(cases.text)
    model = cases.build("MixtralForCausalLM")
    before = loop(model, samples)
    exact(model)(**collate(samples))
    assert dict(dict.items(activations)) == table
    assert_same(model, loop(model, samples), before)
    assert_batched_and_exact(cases.build("MPNetModel"), samples)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_an_encoder_decoder_runs_batched_with_labels_of_other_lengths(name):
    assert_batched_and_exact(cases.build(name), unmasked(cases.translation))


def detection_batch(images):
    layout = ab.Pad(axes=(-2, -1), mask="pixel_mask")
    batch, sizes = ab.Collate({"pixel_values": layout}, with_sizes=True)(images)
    return {**batch, "sizes": sizes}


def test_detr_runs_batched_with_the_collators_pixel_mask():
    model = cases.build("DetrForObjectDetection")
    images = [cases.image(row) for row in range(3)]
    assert_same(model, exact(model, strict=True).per_sample(**detection_batch(images)), loop(model, images))


# With three boxes in each of three images, a label's own axis looks like the batch axis.
@pytest.mark.parametrize("counts", [(2, 0, 5), (3, 3, 3)])
@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_detr_gives_each_image_the_loss_of_its_own_labels(counts):
    need("scipy")
    model = cases.build("DetrForObjectDetection")
    images = [cases.image(row) for row in range(3)]
    labels = [{"class_labels": torch.randint(2, (n,)), "boxes": 0.2 + 0.3 * torch.rand(n, 4)} for n in counts]
    expected = [model(image["pixel_values"][None], labels=[own]).loss for image, own in zip(images, labels)]
    found = exact(model)(**detection_batch(images), labels=labels).loss
    assert_same(model, found, torch.stack(expected))


def test_a_lora_model_runs_batched_with_the_adapters_gradients():
    peft = need("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(cases.build("LlamaForCausalLM"), config).eval()
    assert_batched_and_exact(model, unmasked(cases.language))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_gradient_checkpointing_keeps_the_gradients(reentrant):
    model, samples = cases.build("LlamaForCausalLM").train(), unmasked(cases.language)
    plain = copy.deepcopy(model)
    sum(output.loss for output in loop(plain, samples)).backward()

    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    exact(model, strict=not reentrant)(**collate(samples)).loss.sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@torch.no_grad()
def test_a_sentence_transformer_embeds_each_sentence_as_it_would_alone(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "falls", "on", "every", "roof"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    cases.build("BertForSequenceClassification").bert.save_pretrained(tmp_path)
    model = need("sentence_transformers").SentenceTransformer(
        str(tmp_path), device="cpu", local_files_only=True
    )

    sentences = ["rain falls", "rain falls on every roof", "roof"]
    expected = model.encode(sentences, batch_size=1, convert_to_tensor=True)
    features = collate([{"input_ids": torch.tensor(tokenizer(text).input_ids)} for text in sentences])
    sizes = features.pop("sizes")
    assert_close(exact(model, strict=True)(features, sizes)["sentence_embedding"], expected)


def test_a_models_own_loss_is_one_a_sample_and_weighting_by_tokens_gives_the_plain_loss():
    model, samples = cases.build("LlamaForCausalLM"), unmasked(cases.language)
    batch = collate(samples)
    losses = exact(model, strict=True)(**batch).loss
    assert_close(losses, torch.stack([output.loss for output in loop(model, samples)]))

    del batch["sizes"]
    plain = model(**batch).loss
    # A causal model predicts every label but the first.
    tokens = (batch["labels"][:, 1:] != -100).sum(1)
    assert_same(model, (losses * tokens).sum() / tokens.sum(), plain)
    assert abs(losses.mean() - plain) > 1e-3


def test_the_wrapper_has_the_models_config_and_generates_and_saves_as_it_does(tmp_path):
    model = cases.build("LlamaForCausalLM")
    fast = exact(model)
    assert fast.config is model.config

    prompt = cases.token_ids(6)[None]
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))

    fast.save_pretrained(tmp_path)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)


def make_trainer(model, samples, folder, *, collator=collate, loss=None):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=len(samples),
        per_device_eval_batch_size=2,
        max_steps=3,
        save_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, collator, samples, samples, compute_loss_func=loss)


def classification_loss(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(outputs.logits, labels)


def mean_loss(model, samples):
    return torch.stack([output.loss for output in loop(model, samples)]).mean()


def test_the_trainer_trains_evaluates_resumes_and_saves_as_a_loop_would(tmp_path):
    model, samples = cases.build("BertForSequenceClassification"), unmasked(cases.classified_text)
    config = model.config
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
    model = type(model)(config)
    cases.randomise(model)

    looped = copy.deepcopy(model)
    optimizer = torch.optim.SGD(looped.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        mean_loss(looped, samples).backward()
        optimizer.step()

    trainer = make_trainer(exact(model, strict=True), samples, tmp_path, loss=classification_loss)
    trainer.train()
    assert_same_weights(model, looped)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(looped, samples).item(), rel=1e-4)
    logits = torch.cat([output.logits for output in loop(looped, samples)])
    assert_close(torch.from_numpy(trainer.predict(samples).predictions), logits)

    # This model starts from other weights, so only the checkpoint can bring it to the same end.
    fresh = exact(type(model)(config), strict=True)
    resumed = make_trainer(fresh, samples, tmp_path / "resumed", loss=classification_loss)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    resumed.save_model(tmp_path / "final")
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "final")
    assert_same_weights(saved, looped)


def test_the_trainer_uses_a_language_models_own_loss_as_it_does_without_exact(tmp_path):
    model, samples = cases.build("LlamaForCausalLM"), unmasked(cases.language)
    masked = copy.deepcopy(model)
    plain = make_trainer(masked, samples, tmp_path / "plain", collator=ab.Collate(LAYOUTS))
    plain.train()

    trainer = make_trainer(exact(model, strict=True), samples, tmp_path / "exact")
    trainer.train()
    assert_same_weights(model, masked)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*past_key_values.*deprecated")
def test_a_cache_from_exact_or_predict_serves_the_next_step():
    model = cases.build("LlamaForCausalLM")
    texts = [torch.arange(3, 3 + length) for length in (7, 3, 5)]
    expected = [model(ids[None]).logits[0, -1:] for ids in texts]
    fast, last = exact(model, strict=True), torch.stack([ids[-1:] for ids in texts])

    batch, sizes = ab.Collate(fill=0, with_sizes=True)([{"input_ids": ids[:-1]} for ids in texts])
    cache = fast(**batch, sizes=sizes).past_key_values
    found = fast(input_ids=last, past_key_values=cache, sizes={"input_ids": [1, 1, 1]}).logits
    torch.testing.assert_close(found, torch.stack(expected))

    first = predict(model, [{"input_ids": ids[:-1]} for ids in texts], route="batched")
    samples = [{"input_ids": ids, "past_key_values": own.past_key_values} for ids, own in zip(last, first)]
    with pytest.warns(ab.BatchWarning, match="past_key_values"):
        torch.testing.assert_close([result.logits for result in predict(model, samples)], expected)
