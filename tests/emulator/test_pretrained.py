"""Models as `transformers` gives them, against eager in float64."""

import copy

import pytest
import torch

import toolkit as tk

transformers = pytest.importorskip("transformers")


def test_distilgpt2_emulates_as_it_is_loaded():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    reference, ids = copy.deepcopy(model).double(), torch.tensor([[464, 3290, 318, 845]])

    def step(model):
        logits = model(ids, use_cache=False).logits
        return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).mean(), logits.detach()

    got, want = tk.emulate(step, model, backward=True), step(reference)
    want[0].backward()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_dtype=False)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm(), name


def small(kind, **fields):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1, vocab_size=64, **fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def test_a_decoding_step_fills_a_static_cache():
    model, ids = small("llama"), torch.arange(6)[None]
    want = copy.deepcopy(model).double()(ids).logits
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    model(ids[:, :4], past_key_values=cache)
    got = tk.emulate(lambda ids: model(ids, past_key_values=cache).logits, ids[:, 4:5].clone())
    following = model(ids[:, 5:], past_key_values=cache).logits
    torch.testing.assert_close(torch.cat([got, following], 1), want[:, 4:].float())


def test_a_mixture_of_experts_is_emulated():
    model, ids = small("mixtral", use_cache=False, num_local_experts=4).bfloat16(), torch.arange(16).view(2, 8)
    want = copy.deepcopy(model).double()
    want.set_experts_implementation("eager")
    torch.testing.assert_close(tk.emulate(model, ids).logits.double(), want(ids).logits, rtol=0, atol=5e-3)
