"""Whether `tk.inspect(..., backward=True)` takes real models: a tiny one of each of 25 families, with no GPU.

The weights are random, so nothing is downloaded. A model that cannot be inspected has the error in its row.
"""

import functools
import time
from collections.abc import Callable
from importlib import import_module, util
from typing import Any

import torch

import toolkit as tk
from toolkit.errors import MissingPrerequisite
from toolkit.records.benchmark import Figures

NEEDS_GPU = False

Example = tuple[torch.nn.Module, dict[str, Any]]

_VOCABULARY = 128
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "vocab_size": _VOCABULARY, "use_cache": False, "pad_token_id": 0}
_STATE_SPACE = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": _VOCABULARY, "use_cache": False}
_ENCODER_DECODER = {
    "d_model": 64,
    "vocab_size": _VOCABULARY,
    "use_cache": False,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}


def _library(name: str) -> Any:
    if util.find_spec(name) is None:
        raise MissingPrerequisite(f"The families section needs {name}. Install it: pip install 'toolkit[models]'.")
    return import_module(name)


def _transformer(kind: str, head: str, **fields: Any) -> torch.nn.Module:
    transformers = _library("transformers")
    config = transformers.AutoConfig.for_model(kind, **fields)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def _tokens(count: int = 16) -> torch.Tensor:
    return torch.randint(3, _VOCABULARY, (2, count))


def _text(kind: str, head: str = "ForCausalLM", sizes: dict[str, Any] = _DECODER, **fields: Any) -> Example:
    return _transformer(kind, head, **{**sizes, **fields}), {"input_ids": _tokens(), "labels": _tokens()}


def _image(kind: str, head: str = "", /, **fields: Any) -> Example:
    return _transformer(kind, head, **fields), {"pixel_values": torch.randn(2, 3, 32, 32)}


def _timm(name: str, **fields: Any) -> Example:
    return _library("timm").create_model(name, num_classes=10, **fields), {"x": torch.randn(2, 3, 64, 64)}


def _mlp_mixer() -> Example:
    model = _library("timm").models.MlpMixer(num_classes=10, img_size=64, num_blocks=1, embed_dim=64)
    return model, {"x": torch.randn(2, 3, 64, 64)}


def _clip() -> Example:
    text, vision = {**_ENCODER, "vocab_size": _VOCABULARY}, {**_ENCODER, "image_size": 32, "patch_size": 8}
    model = _transformer("clip", "", text_config={**text, "bos_token_id": 1, "eos_token_id": 2}, vision_config=vision)
    return model, {"input_ids": _tokens(), "pixel_values": torch.randn(2, 3, 32, 32)}


def _whisper() -> Example:
    sizes = {"num_mel_bins": 16, "max_source_positions": 16, "bos_token_id": 1, "eos_token_id": 2}
    model = _transformer("whisper", "ForSpeechSeq2Seq", **_ENCODER_DECODER, **sizes)
    return model, {"input_features": torch.randn(2, 16, 32), "labels": _tokens(8)}


def _wav2vec2() -> Example:
    convolutions = {"conv_dim": (32, 32), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 16}
    return _transformer("wav2vec2", "", **_ENCODER, **convolutions), {"input_values": torch.randn(2, 400)}


def _encodec() -> Example:
    sizes = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [2], "num_lstm_layers": 1, "codebook_size": 16}
    model = _transformer("encodec", "", **sizes, target_bandwidths=[48.0])
    return model, {"input_values": torch.randn(2, 1, 32)}


FAMILIES: dict[str, Callable[[], Example]] = {
    # Decoders and text encoders
    "gpt2": lambda: _text("gpt2", bos_token_id=1, eos_token_id=2),
    "llama": lambda: _text("llama"),
    "gemma2": lambda: _text("gemma2", head_dim=16, sliding_window=8),
    "bloom": lambda: _text("bloom"),
    "bert": lambda: _text("bert", "ForMaskedLM"),
    "deberta-v2": lambda: _text("deberta-v2", "ForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    # Mixtures of experts
    "mixtral": lambda: _text("mixtral", num_local_experts=4),
    "qwen2_moe": lambda: _text(
        "qwen2_moe", num_experts=8, moe_intermediate_size=32, shared_expert_intermediate_size=64
    ),
    "deepseek_v3": lambda: _text(
        "deepseek_v3",
        num_key_value_heads=4,
        first_k_dense_replace=0,
        n_routed_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        q_lora_rank=32,
        kv_lora_rank=32,
    ),
    # State-space and recurrent models
    "mamba": lambda: _text("mamba", sizes=_STATE_SPACE),
    "mamba2": lambda: _text("mamba2", sizes=_STATE_SPACE, num_heads=8, head_dim=16, n_groups=2, chunk_size=8),
    "lfm2": lambda: _text("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"]),
    # Encoder-decoders
    "t5": lambda: _text("t5", "ForSeq2SeqLM", d_kv=16, d_ff=128, num_decoder_layers=1, decoder_start_token_id=0),
    "bart": lambda: _text("bart", "ForSeq2SeqLM", _ENCODER_DECODER),
    # Audio
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "encodec": _encodec,
    # Vision
    "clip": _clip,
    "dinov2": lambda: _image("dinov2", **_ENCODER, image_size=64, patch_size=8),
    "segformer": lambda: _image(
        "segformer", "ForSemanticSegmentation", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[16, 32]
    ),
    "resnet": lambda: _timm("test_resnet"),
    "efficientnet": lambda: _timm("test_efficientnet"),
    "convnext": lambda: _timm("test_convnext", depths=(1, 1, 1, 1)),
    "swin": lambda: _timm(
        "swin_tiny_patch4_window7_224", img_size=64, window_size=4, embed_dim=24, depths=(2,), num_heads=(3,)
    ),
    "mlp_mixer": _mlp_mixer,
}


def _inspect(make: Callable[[], Example]) -> Figures:
    """A training step in bfloat16, for an H100."""
    torch.manual_seed(0)
    model, inputs = make()
    inputs = {name: t.bfloat16() if t.is_floating_point() else t for name, t in inputs.items()}
    start = time.perf_counter()
    c = tk.inspect(model.bfloat16().train(), **inputs, target="h100", backward=True)
    if {graph.direction for graph in c.graphs if graph.kernels} != {"forward", "backward"}:
        raise AssertionError(f"expected kernels of both passes, and got\n{c}")
    counts = {"graphs": len(c.graphs), "graph_breaks": len(c.graph_breaks), "kernels": len(c.kernels)}
    return {**counts, "extern_calls": len(c.extern_calls), "inspect_s": time.perf_counter() - start}


CASES = {name: functools.partial(_inspect, make) for name, make in FAMILIES.items()}
