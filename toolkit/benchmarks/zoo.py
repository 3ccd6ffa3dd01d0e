"""Fourteen public models at their published widths, with random weights. They need the `models` extra.

>>> model, args, backward = ZOO["gpt2"](device="meta")

A model returns the loss of a training step, or the output of an inference step. With `small=True` it has one layer
and a batch that a CPU can run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ZooStep = tuple[nn.Module, tuple[Tensor, ...], bool]


class LanguageLoss(nn.Module):
    def __init__(self, model: nn.Module, autocast: bool) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, ids: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.autocast):
            return self.model(input_ids=ids, labels=labels, attention_mask=mask).loss


class ImageLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return F.cross_entropy(self.model(images), labels)


class NextToken(nn.Module):
    def __init__(self, model: nn.Module, cache: Any) -> None:
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, past_key_values=self.cache, use_cache=True).logits


@dataclass(frozen=True)
class TextModel:
    """A `transformers` model. Its weights are float32 under `autocast`, else bfloat16.

    With `padded`, rows are from a quarter full to full. With `decode`, a step is one token over a half-full cache.
    """

    kind: str
    head: str
    batch: int
    length: int
    layers: int
    autocast: bool = False
    padded: bool = False
    decode: bool = False
    attention: str | None = None
    config: dict[str, Any] = field(default_factory=dict)

    def __call__(self, device: str = "cuda", small: bool = False) -> ZooStep:
        import transformers

        config = transformers.AutoConfig.for_model(self.kind, **self.config, use_cache=self.decode)
        config.num_hidden_layers = 1 if small else self.layers
        batch, length = (min(self.batch, 2), 16) if small else (self.batch, self.length)
        with torch.device(device):
            auto = getattr(transformers, f"AutoModelFor{self.head}")
            model = auto.from_config(config, attn_implementation=self.attention)
            ids = torch.randint(5, config.vocab_size, (batch, length))
        model = model if self.autocast else model.bfloat16()
        if self.decode:
            cache = transformers.StaticCache(config=config, max_cache_len=length)
            prompt = ids[:, : length // 2]
            model.eval().requires_grad_(False)(input_ids=prompt, past_key_values=cache, logits_to_keep=1)
            return NextToken(model, cache), (ids[:, :1].clone(),), False
        args: tuple[Tensor, ...] = ids, ids.clone()
        if self.padded:
            filled = torch.linspace(0.25, 1, batch, device=device)[:, None] * length
            mask = torch.arange(length, device=device) < filled
            args = ids, ids.masked_fill(~mask, -100), mask.long()
        return LanguageLoss(model.train(), self.autocast), args, True


@dataclass(frozen=True)
class ImageModel:
    """A `timm` model on channels-last images of 224 x 224: trained under autocast, or run in bfloat16."""

    name: str
    batch: int
    train: bool = True

    def __call__(self, device: str = "cuda", small: bool = False) -> ZooStep:
        import timm

        model: Any = timm.create_model(self.name)
        model.to(device, memory_format=torch.channels_last)
        images = torch.randn(2 if small else self.batch, 224, 224, 3, device=device).permute(0, 3, 1, 2).detach()
        if not self.train:
            return model.bfloat16().eval().requires_grad_(False), (images.bfloat16(),), False
        return ImageLoss(model), (images, torch.randint(1000, (len(images),), device=device)), True


_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
ZOO: dict[str, Callable[..., ZooStep]] = {
    "llama": TextModel("llama", "CausalLM", 4, 2048, 8, config=_LLAMA_1B),
    "llama_padded": TextModel("llama", "CausalLM", 4, 2048, 8, padded=True, config=_LLAMA_1B),
    "gemma2": TextModel("gemma2", "CausalLM", 2, 2048, 4, attention="eager"),
    "gpt2": TextModel("gpt2", "CausalLM", 16, 1024, 12, autocast=True),
    "bert": TextModel("bert", "MaskedLM", 32, 512, 12, autocast=True),
    "bert_padded": TextModel("bert", "MaskedLM", 32, 512, 12, autocast=True, padded=True),
    "t5": TextModel("t5", "Seq2SeqLM", 32, 512, 6, autocast=True, config={"decoder_start_token_id": 0}),
    "vit": ImageModel("vit_base_patch16_224", 128),
    "swin": ImageModel("swin_tiny_patch4_window7_224", 128),
    "convnext": ImageModel("convnext_tiny", 128),
    "resnet50": ImageModel("resnet50", 128),
    "efficientnet": ImageModel("efficientnet_b0", 128),
    "llama_decode": TextModel("llama", "CausalLM", 1, 2048, 16, decode=True, config=_LLAMA_1B),
    "mobilenet_infer": ImageModel("mobilenetv3_large_100", 256, train=False),
}
_QWEN3 = {**_LLAMA_1B, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "vocab_size": 151936}
_PYTHIA_410M = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 50304}
# No pass was written for these.
OTHERS: dict[str, Callable[..., ZooStep]] = {
    "distilbert": TextModel("distilbert", "MaskedLM", 32, 512, 6, autocast=True),
    "qwen3": TextModel("qwen3", "CausalLM", 4, 2048, 6, config=_QWEN3),
    "opt": TextModel("opt", "CausalLM", 16, 1024, 6, autocast=True, padded=True),
    "bloom": TextModel("bloom", "CausalLM", 4, 1024, 4, config={"hidden_size": 1024, "n_head": 16}),
    "levit": ImageModel("levit_128s", 256, train=False),
    "neox": TextModel("gpt_neox", "CausalLM", 8, 2048, 6, config=_PYTHIA_410M),
    "mobilenetv2": ImageModel("mobilenetv2_100", 128),
    "mixer": ImageModel("mixer_b16_224", 128),
}
