"""Widely used Transformers architectures, built tiny from their configs, with inputs as their processors make them.

Only widths, depths and vocabularies shrink. Attention, caches and experts keep their default implementations.
Sliding windows and chunks are set among the samples' lengths, so that samples lie on both sides of them.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from benchmarks._exact_check import Case

Fields = dict[str, torch.Tensor]

VOCABULARY = 64
TOKENS = (13, 4, 9, 18)
TARGETS = (5, 8, 3, 6)
IMAGES = ((65, 99), (93, 71), (67, 66), (80, 96))
IMAGES_BY_32 = ((64, 128), (96, 64), (64, 64), (64, 96))
WAVES = (811, 403, 650, 1002)
FRAMES = (37, 18, 25, 44)


def token_ids(length: int) -> torch.Tensor:
    """Ordinary tokens. The first few and the last are special."""
    return torch.randint(5, VOCABULARY - 1, (length,))


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.int64)


def text(row: int) -> Fields:
    return {"input_ids": token_ids(TOKENS[row]), "attention_mask": ones(TOKENS[row])}


def classified_text(row: int) -> Fields:
    return {**text(row), "labels": torch.tensor(row % 2)}


def text_pair(row: int) -> Fields:
    second = torch.arange(TOKENS[row]) >= TOKENS[row] // 2
    return {**classified_text(row), "token_type_ids": second.long()}


def tagged_text(row: int) -> Fields:
    labels = torch.randint(2, (TOKENS[row],))
    labels[0] = -100
    return {**text(row), "labels": labels}


def language(row: int) -> Fields:
    sample = text(row)
    labels = sample["input_ids"].clone()
    labels[:2] = -100
    return {**sample, "labels": labels}


def translation(row: int) -> Fields:
    return {**text(row), "labels": token_ids(TARGETS[row])}


def image(row: int) -> Fields:
    return {"pixel_values": torch.randn(3, *IMAGES[row])}


def image_by_32(row: int) -> Fields:
    return {"pixel_values": torch.randn(3, *IMAGES_BY_32[row])}


def masked_image(row: int) -> Fields:
    return {**image(row), "pixel_mask": ones(*IMAGES[row])}


def square_image(row: int) -> Fields:
    side = (64, 96, 48, 80)[row]
    return {"pixel_values": torch.randn(3, side, side)}


def video(row: int) -> Fields:
    return {"pixel_values": torch.randn(4, 3, 32, 32)}


def captioned_image(row: int) -> Fields:
    sample = text(row)
    sample["input_ids"][-1] = 3
    return {**sample, **image(row)}


def chat_with_image(row: int) -> Fields:
    """A prompt with a placeholder for each of the image's four patches."""
    words = token_ids(TOKENS[row])
    ids = torch.cat([words[: row + 1], torch.full((4,), VOCABULARY - 1), words[row + 1 :]])
    return {"input_ids": ids, "attention_mask": ones(len(ids)), "pixel_values": torch.randn(3, 32, 32)}


def wave(row: int) -> Fields:
    return {"input_values": torch.randn(WAVES[row])}


def masked_wave(row: int) -> Fields:
    return {**wave(row), "attention_mask": ones(WAVES[row])}


def mono_wave(row: int) -> Fields:
    return {"input_values": torch.randn(1, WAVES[row]), "padding_mask": ones(WAVES[row])}


def filterbank(row: int) -> Fields:
    return {"input_features": torch.randn(FRAMES[row], 16), "attention_mask": ones(FRAMES[row])}


def transcribed_filterbank(row: int) -> Fields:
    return {**filterbank(row), "labels": token_ids(TARGETS[row])}


def transcribed_window(row: int) -> Fields:
    return {"input_features": torch.randn(16, 40), "labels": token_ids(TARGETS[row])}


def spectrogram(row: int) -> Fields:
    return {"input_values": torch.randn(46, 26)}


@dataclass(frozen=True)
class Architecture:
    """The settings of a model's config, the maker of its samples, and the options of its call."""

    config: Mapping[str, object]
    sample: Callable[[int], Fields]
    options: Mapping[str, object] = field(default_factory=dict)
    remark: str = ""


LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
TEXT = LAYERS | WORDS
DECODER = TEXT | {"num_key_value_heads": 2}
HEADS = DECODER | {"head_dim": 8}
WINDOWED = HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GPT = WORDS | {"n_embd": 32, "n_layer": 2, "n_head": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
T5 = WORDS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 1}
STACKS = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
STACKS |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
BART = WORDS | STACKS | {"decoder_start_token_id": 3}
MAMBA = WORDS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
VIT = LAYERS | {"image_size": 32, "patch_size": 16}
RESIZED = {"interpolate_pos_encoding": True}
STAGES = ["stage1", "stage2", "stage3", "stage4"]
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
CONVNEXT = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
MIX = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1], "num_attention_heads": [1, 2, 2, 4]}
MIX |= {"decoder_hidden_size": 16}
DETR = STACKS | {"num_queries": 6, "backbone_config": {"model_type": "resnet", **RESNET}}
NECK = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
WAV2VEC = TEXT | {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 2]}
WAV2VEC |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
ONE_SIZE = "takes one size"

# fmt: off
TEXT_ENCODERS = {
    "BertForSequenceClassification": Architecture(TEXT, text_pair),
    "RobertaForMaskedLM": Architecture(TEXT, language),
    "XLMRobertaForTokenClassification": Architecture(TEXT, tagged_text),
    "DistilBertForSequenceClassification": Architecture(
        WORDS | {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}, classified_text),
    "AlbertForSequenceClassification": Architecture(TEXT | {"embedding_size": 16}, text_pair),
    "ElectraForQuestionAnswering": Architecture(TEXT | {"embedding_size": 16}, text),
    "DebertaV2ForSequenceClassification": Architecture(
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8,
                "position_biased_input": False, "pooler_hidden_size": 32}, classified_text),
    "MPNetModel": Architecture(TEXT, text),
    "ModernBertForMaskedLM": Architecture(
        TEXT | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}, language),
    "EsmForMaskedLM": Architecture(
        TEXT | {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4}, language),
    "LongformerForSequenceClassification": Architecture(TEXT | {"attention_window": 8}, classified_text),
    "XLNetForSequenceClassification": Architecture(
        WORDS | {"d_model": 32, "d_inner": 48, "n_layer": 2, "n_head": 4, "d_head": 8}, text_pair),
}
DECODERS = {
    "GPT2LMHeadModel": Architecture(GPT, language),
    "LlamaForCausalLM": Architecture(DECODER, language),
    "MistralForCausalLM": Architecture(DECODER | {"sliding_window": 8}, language),
    "Qwen2ForCausalLM": Architecture(DECODER, language),
    "Qwen3ForCausalLM": Architecture(HEADS, language),
    "GemmaForCausalLM": Architecture(HEADS, language),
    "Gemma2ForCausalLM": Architecture(WINDOWED, language),
    "Gemma3ForCausalLM": Architecture(WINDOWED, language),
    "PhiForCausalLM": Architecture(DECODER, language),
    "Phi3ForCausalLM": Architecture(DECODER, language),
    "OPTForCausalLM": Architecture(TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, language),
    "BloomForCausalLM": Architecture(WORDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, language),
    "FalconForCausalLM": Architecture(TEXT, language),
    "GPTNeoXForCausalLM": Architecture(TEXT, language),
    "GPTJForCausalLM": Architecture(GPT | {"rotary_dim": 4}, language),
    "Olmo2ForCausalLM": Architecture(DECODER, language),
}
MIXTURES_OF_EXPERTS = {
    "MixtralForCausalLM": Architecture(DECODER | {"num_local_experts": 4}, language),
    "Qwen2MoeForCausalLM": Architecture(DECODER | EXPERTS | {"shared_expert_intermediate_size": 16}, language),
    "Qwen3MoeForCausalLM": Architecture(HEADS | EXPERTS, language),
    "DeepseekV3ForCausalLM": Architecture(
        TEXT | {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2,
                "topk_group": 1, "moe_intermediate_size": 16, "first_k_dense_replace": 1, "kv_lora_rank": 8,
                "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}, language),
    "GptOssForCausalLM": Architecture(WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}, language),
}
ENCODER_DECODERS = {
    "T5ForConditionalGeneration": Architecture(T5, translation),
    "MT5ForConditionalGeneration": Architecture(T5, translation),
    "BartForConditionalGeneration": Architecture(BART, translation),
    "MBartForConditionalGeneration": Architecture(BART, translation),
    "MarianMTModel": Architecture(BART, translation),
    "M2M100ForConditionalGeneration": Architecture(BART, translation),
    "PegasusForConditionalGeneration": Architecture(BART, translation),
}
STATE_SPACE_MODELS = {
    "MambaForCausalLM": Architecture(MAMBA, language),
    "Mamba2ForCausalLM": Architecture(
        MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}, language),
    "JambaForCausalLM": Architecture(
        DECODER | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4,
                   "use_mamba_kernels": False}, language),
}
IMAGE_ENCODERS = {
    "ViTForImageClassification": Architecture(VIT, image, RESIZED),
    "DeiTForImageClassification": Architecture(VIT, image, RESIZED),
    "BeitForImageClassification": Architecture(VIT | {"use_relative_position_bias": True}, image),
    "Dinov2Model": Architecture(VIT, image),
    "SiglipVisionModel": Architecture(VIT, image, RESIZED),
    "SwinForImageClassification": Architecture(SWIN, image),
    "ConvNextForImageClassification": Architecture(CONVNEXT, image),
    "ResNetForImageClassification": Architecture(RESNET, image),
    "MobileNetV2ForImageClassification": Architecture({"depth_multiplier": 0.25}, image),
    "MobileViTForImageClassification": Architecture(
        {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]}, image),
    "VideoMAEForVideoClassification": Architecture(VIT | {"num_frames": 4}, video, remark=ONE_SIZE),
}
DETECTORS = {
    "DetrForObjectDetection": Architecture(DETR, masked_image),
    "TableTransformerForObjectDetection": Architecture(DETR, masked_image),
    "DeformableDetrForObjectDetection": Architecture(
        DETR | {"d_model": 64, "backbone_config": DETR["backbone_config"] | {"out_features": STAGES[1:]}},
        masked_image),
    "RTDetrForObjectDetection": Architecture(
        STACKS | {"backbone_config": {"model_type": "rt_detr_resnet", **RESNET, "out_features": STAGES[1:]},
                  "encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "encoder_layers": 1,
                  "decoder_in_channels": [32, 32, 32], "num_queries": 6},
        image_by_32, remark="sides are multiples of 32"),
    "YolosForObjectDetection": Architecture(VIT | {"image_size": [32, 48], "num_detection_tokens": 6}, image),
}
SEGMENTATION_AND_DEPTH = {
    "SegformerForSemanticSegmentation": Architecture(MIX, image),
    "UperNetForSemanticSegmentation": Architecture(
        {"backbone_config": {"model_type": "convnext", **CONVNEXT, "out_features": STAGES}, "hidden_size": 16,
         "auxiliary_in_channels": 16, "auxiliary_channels": 8}, image),
    "Mask2FormerForUniversalSegmentation": Architecture(
        {"backbone_config": {"model_type": "swin", **SWIN, "depths": [1] * 4, "num_heads": [2] * 4,
                             "out_features": STAGES},
         "feature_size": 64, "mask_feature_size": 64, "hidden_dim": 64, "encoder_feedforward_dim": 48,
         "dim_feedforward": 48, "encoder_layers": 1, "decoder_layers": 4, "num_attention_heads": 4,
         "num_queries": 6}, masked_image),
    "DPTForDepthEstimation": Architecture(
        VIT | NECK | {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]}, square_image,
        remark="images are square"),
    "DepthAnythingForDepthEstimation": Architecture(
        NECK | {"backbone_config": {"model_type": "dinov2", **VIT, "num_hidden_layers": 4, "out_features": STAGES,
                                    "reshape_hidden_states": False},
                "patch_size": 16, "reassemble_hidden_size": 32, "head_hidden_size": 8}, image),
}
AUDIO = {
    "Wav2Vec2ForCTC": Architecture(WAV2VEC, wave),
    "HubertForCTC": Architecture(
        WAV2VEC | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}, masked_wave),
    "WavLMForSequenceClassification": Architecture(WAV2VEC, masked_wave),
    "Wav2Vec2BertForCTC": Architecture(
        TEXT | {"feature_projection_input_dim": 16, "conv_depthwise_kernel_size": 7}, filterbank),
    "WhisperForConditionalGeneration": Architecture(
        BART | {"num_mel_bins": 16, "max_source_positions": 20}, transcribed_window,
        remark="the sound takes one size"),
    "Speech2TextForConditionalGeneration": Architecture(
        BART | {"input_feat_per_channel": 16, "conv_channels": 16}, transcribed_filterbank),
    "ASTForAudioClassification": Architecture(
        LAYERS | {"max_length": 46, "num_mel_bins": 26}, spectrogram, remark=ONE_SIZE),
    "EncodecModel": Architecture(
        {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [5, 4], "codebook_size": 16,
         "target_bandwidths": [12.0]}, mono_wave),
}
TEXT_WITH_IMAGES = {
    "CLIPModel": Architecture(
        {"text_config": TEXT, "vision_config": VIT, "projection_dim": 16}, captioned_image, RESIZED),
    "LlavaForConditionalGeneration": Architecture(
        {"text_config": {"model_type": "llama", **DECODER}, "image_token_index": VOCABULARY - 1,
         "vision_config": {"model_type": "clip_vision_model", **VIT}, "image_seq_length": 4},
        chat_with_image, remark="the image takes one size"),
}
# fmt: on
ARCHITECTURES = TEXT_ENCODERS | DECODERS | MIXTURES_OF_EXPERTS | ENCODER_DECODERS | STATE_SPACE_MODELS
ARCHITECTURES |= IMAGE_ENCODERS | DETECTORS | SEGMENTATION_AND_DEPTH | AUDIO | TEXT_WITH_IMAGES


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Give a model weights, biases and statistics like trained ones. Fresh zeros and ones would hide leaks."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or name.endswith(("inv_freq", "inited")):
            continue
        if tensor.squeeze().ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("weight", "running_var", "lambda1", "layer_scale_parameter")):
            tensor.uniform_(0.6, 1.3)
        else:
            tensor.add_(0.2 * torch.randn_like(tensor))


def build(name: str) -> nn.Module:
    """The tiny model of this class of Transformers, in evaluation mode."""
    import transformers

    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**deepcopy(ARCHITECTURES[name].config)))
    randomise(model)
    return model.eval()


def make_case(name: str) -> Case:
    architecture = ARCHITECTURES[name]
    samples = [architecture.sample(row) for row in range(4)]
    return Case(build(name), samples, architecture.options, architecture.remark, thorough=True)


def transformers_cases() -> dict[str, Callable[[], Case]]:
    return {name: partial(make_case, name) for name in ARCHITECTURES}
