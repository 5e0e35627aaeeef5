"""Tokenizers, processors, decoders, adapters and sentence embedders, as their users call them."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import anybatch as ab
from anybatch.torch import check_padding, predict
from tests.predict.language_models import TINY, decoder, tokens, transformers
from tests.support import need

routes = pytest.mark.parametrize("route", ["fastest", "batched"])

TEXTS = ["a red fox ran past the old mill", "the fox", "a fox ran past"]


@pytest.fixture(scope="module")
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TEXTS[0].split()]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.fixture
def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**TINY)).eval()


def logits_alone(model, encodings):
    return [model(**encoding).logits[0] for encoding in encodings]


def last_line(error):
    return eval(f"dict({str(error).splitlines()[-1]})")


@routes
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_tensors": "np", "return_offsets_mapping": True, "return_length": True},
        {"return_tensors": "pt", "padding": "max_length", "max_length": 12},
    ],
)
def test_tokenizer_output_is_taken_as_it_comes(route, options, tokenizer, bert):
    samples = [tokenizer(text, **options) for text in TEXTS]
    results, report = predict(bert, samples, route=route, with_report=True)
    expected = logits_alone(bert, [tokenizer(text, return_tensors="pt") for text in TEXTS])
    assert_close([result.logits for result in results], expected)
    assert report.alone == 0


def test_a_list_of_one_text_and_an_encoding_without_its_batch_axis_are_one_sample(tokenizer, bert):
    encodings = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    squeezed = [transformers.BatchEncoding({key: x[0] for key, x in each.items()}) for each in encodings]
    for samples in ([tokenizer([text]) for text in TEXTS], squeezed):
        assert_close([result.logits for result in predict(bert, samples)], logits_alone(bert, encodings))


def test_a_plain_dict_with_batch_axes_fails_with_a_fix(tokenizer, bert):
    samples = [dict(tokenizer(text, return_tensors="pt")) for text in TEXTS]
    with pytest.raises(Exception, match="have one already") as caught:
        predict(bert, samples)
    results = predict(bert, samples, **last_line(caught.value))
    assert_close([result.logits for result in results], logits_alone(bert, samples))


def test_an_encoding_of_several_texts_is_refused_with_a_fix_for_multiple_choice(tokenizer):
    model = transformers.BertForMultipleChoice(transformers.BertConfig(**TINY)).eval()
    samples = [tokenizer([text, "the mill"], padding=True, return_tensors="pt") for text in TEXTS]
    with pytest.raises(ab.BatchError, match=r"Sample 0 .* 'input_ids' .* batch of 2") as caught:
        predict(model, samples)
    results = predict(model, samples, **last_line(caught.value))
    expected = logits_alone(model, [{key: x[None] for key, x in sample.items()} for sample in samples])
    assert_close([result.logits for result in results], expected)


@pytest.mark.parametrize("return_tensors", [None, "pt"])
def test_processor_output_is_taken_as_it_comes(return_tensors):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    sounds = [np.random.default_rng(length).random(length, "float32") for length in (30, 41, 17)]
    samples = [extractor(sound, sampling_rate=16_000, return_tensors=return_tensors) for sound in sounds]
    results = predict(lambda input_values: input_values.cumsum(1), samples, route="batched")
    assert_close(results, [torch.as_tensor(sample["input_values"][0]).cumsum(0) for sample in samples])


@routes
@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_a_processors_field_without_a_row_for_the_sample_reaches_the_model_as_it_is(route):
    def model(input_ids, pixel_values):
        assert pixel_values.ndim == 2
        return input_ids + pixel_values.mean()

    samples = []
    for ids in tokens(3, 5, 4):
        samples.append(
            transformers.BatchFeature({"input_ids": ids[None], "pixel_values": torch.rand(len(ids), 6)})
        )
    assert_close(predict(model, samples, route=route), [model(**sample)[0] for sample in samples])


def test_rows_of_a_dataset_run_batched_with_their_own_labels(tokenizer, bert):
    rows = []
    for at, text in enumerate(TEXTS):
        rows.append({"id": at, "text": text, "words": text.split(), "labels": at % 2, **tokenizer(text)})
    results, report = predict(bert, rows, route="batched", with_report=True)
    assert (report.batched, report.left_out) == (3, ("id", "text", "words"))
    for row, result in zip(rows, results, strict=True):
        alone = bert(**tokenizer(row["text"], return_tensors="pt"), labels=torch.tensor([row["labels"]]))
        assert_close((result.loss, result.logits), (alone.loss, alone.logits[0]))


@routes
@pytest.mark.parametrize("adapted", [False, True])
def test_options_reach_a_decoder_and_its_adapter_unchanged(route, adapted):
    model = decoder()
    if adapted:
        peft = need("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        ).eval()
    options = {"logits_to_keep": 1, "output_hidden_states": True, "use_cache": False}
    samples = [{"input_ids": ids, "text": str(ids), **options} for ids in tokens(7, 3, 5)]
    results, report = predict(model, samples, route=route, with_report=True)
    assert report.batched == 3
    for sample, result in zip(samples, results, strict=True):
        alone = model(input_ids=sample["input_ids"][None], **options)
        assert_close(result.logits, alone.logits[0])
        assert_close(result.hidden_states[-1], alone.hidden_states[-1][0])


@routes
def test_each_result_has_its_own_cache_that_the_model_takes_back(route):
    model, sequences = decoder(), tokens(7, 3, 5)
    results = predict(model, [ids[:-1] for ids in sequences], route=route)
    for ids, result in zip(sequences, results, strict=True):
        keys = result.cache.layers[0].keys
        assert keys.shape == (1, 2, len(ids) - 1, 8)
        assert keys.untyped_storage().nbytes() == keys.nbytes
        step = model(ids[None, -1:], cache=result.cache)
        assert_close(step.logits[0, 0], model(ids[None]).logits[0, -1])


@pytest.mark.filterwarnings("ignore:Samples .* run one at a time")
def test_a_cache_in_a_sample_advances_once():
    model, sequences = decoder(), tokens(7, 3)
    caches = [result.cache for result in predict(model, [ids[:-1] for ids in sequences])]
    results = predict(
        model, [{"input_ids": ids[-1:], "cache": cache} for ids, cache in zip(sequences, caches)]
    )
    for ids, cache, result in zip(sequences, caches, results, strict=True):
        assert_close(result.logits[0], model(ids[None]).logits[0, -1])
        assert cache.get_seq_length() == result.cache.get_seq_length() == len(ids)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_sentence_transformer_gives_the_embeddings_of_encode(tokenizer, bert, tmp_path):
    bert.bert.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = need("sentence_transformers").SentenceTransformer(
        str(tmp_path), device="cpu", local_files_only=True
    )
    expected = [model.encode(text, convert_to_tensor=True) for text in TEXTS]
    for route, tokenize in [("batched", tokenizer), ("fastest", lambda text: model.preprocess([text]))]:
        results = predict(model, TEXTS, inputs=tokenize, route=route)
        assert_close([result["sentence_embedding"] for result in results], expected)


def test_check_padding_reads_samples_as_predict_does(tokenizer, bert):
    samples = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    assert check_padding(bert, samples).ok
    rows = [{"input_ids": ids, "text": "a", "logits_to_keep": 1, "use_cache": False} for ids in tokens(7, 3)]
    assert not check_padding(decoder(), rows).ok
