"""The built-in passes on public model code, at a tiny size: where they fire, and that the step stays the same."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import Traced
from toolkit import passes
from toolkit.numerics.distances import relative_difference

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
PRE_GRAD = [name for name, each in passes.BUILT_IN.items() if each.stage == "pre_grad"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 40}


def fired(model, step, dynamic=False):
    """The passes that matched in a training step, whose loss and gradients must be those of eager PyTorch."""
    traced, weights = Traced(step, PRE_GRAD, dynamic), [*model.double().eval().parameters()]
    got, expected = ([loss := run(), *torch.autograd.grad(loss, weights)] for run in (traced.call, step))
    flat = [[torch.cat([each.flatten() for each in part])] for part in (got, expected)]
    assert relative_difference(*flat) < 1e-5 and traced.matches  # these models compute some parts in float32
    return {each.name for each in traced.outcomes if each.matches}


def language_model(kind, head, attention, **fields):
    config = transformers.AutoConfig.for_model(kind, **fields, use_cache=False)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention)


def test_llama():
    model, ids = language_model("llama", "CausalLM", "sdpa", **SIZES, num_key_value_heads=1), torch.randint(40, (2, 6))
    logits = lambda: model(input_ids=ids).logits.flatten(0, 1)
    found = fired(model, lambda: F.cross_entropy(logits(), ids.flatten()))
    assert found == {"attention_masks", "chunked_loss", "merge_projections", "embedding_gradient"}


def test_bert_with_its_attention_written_out_and_padding():
    model, ids = language_model("bert", "MaskedLM", "eager", **SIZES), torch.randint(40, (2, 6))
    mask = torch.arange(6) < torch.tensor([[3], [6]])
    found = fired(model, lambda: model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss)
    assert found == {"fused_attention", "chunked_loss", "merge_projections", "embedding_gradient"}


def test_swin():
    sizes = {"img_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": 8, "depths": (2,), "num_heads": (2,)}
    model, images = timm.models.SwinTransformer(**sizes, num_classes=4), torch.randn(2, 3, 16, 16).double()
    assert fired(model, lambda: model(images).square().sum()) == {"fused_attention", "patch_convolution"}
