"""Tiny Transformers models, with weights large enough for a leak between tokens to show."""

import torch

from tests.support import need

transformers = need("transformers")

TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def decoder(name="llama", attention="sdpa"):
    config = transformers.AutoConfig.for_model(name, **TINY)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def tokens(*lengths):
    return [torch.randint(3, 50, (length,)) for length in lengths]
