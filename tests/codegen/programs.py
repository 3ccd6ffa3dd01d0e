"""The programs whose kernels were recorded on a GPU. `CASES[name](device)` gives a Program."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from tests.codegen import models, raw_ops

BF16, INT = torch.bfloat16, torch.int32


@dataclass
class Program:
    fn: object
    args: list
    backward: bool = False
    dynamic: bool = False
    options: dict = field(default_factory=dict)


def program(fn, *shapes, dtype=torch.float32, **settings):
    """A shape is a tuple of sizes, which may end in a dtype of its own. Only layouts matter, so all values are zero."""

    def build(device):
        def tensor(*shape):
            own = shape[-1] if shape and isinstance(shape[-1], torch.dtype) else None
            zeros = torch.zeros(shape[:-1] if own else shape, dtype=own or dtype, device=device)
            return zeros.requires_grad_(settings.get("backward", False) and zeros.is_floating_point())

        with torch.device(device):
            made = fn.build() if isinstance(fn, Built) else fn
        return Program(made, [tensor(*shape) for shape in shapes], **settings)

    return build


@dataclass
class Built:
    """A module or closure that has to be made on the device."""

    build: object


def relative_bias(q, k, v):
    return flex_attention(q, k, v, score_mod=lambda score, batch, head, row, column: score + 0.01 * (row - column))


def constants(x):
    return x * torch.tensor(2.0) + torch.ones(12, device=x.device) + torch.tensor([1.0, 2.0, 3.0] * 4, device=x.device)


def product(a, b):
    return torch.relu(a @ b)


HEADS = [(1, 2, 128, 32)] * 3
TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
SMALL = {
    "pointwise": program(lambda x, y: torch.sigmoid(torch.tanh(torch.sin(x) * y + 1)), (33, 100), (100,)),
    "softmax": program(lambda x: F.softmax(x, -1), (16, 500)),
    "softmax_long": program(lambda x: F.softmax(x, -1), (4, 20000)),
    "layer_norm": program(lambda x, w, b: F.layer_norm(x, w.shape, w, b), (48, 256), (256,), (256,), backward=True),
    "big_sum": program(lambda x: torch.sum(x), (1 << 20,)),
    "transpose_add": program(lambda x, y: x + y.t(), (128, 192), (192, 128)),
    "mm_relu": program(product, (64, 128), (128, 96)),
    "mm_template": program(product, (64, 128), (128, 96), dtype=BF16, options=TEMPLATES),
    "inline_asm": program(lambda x: raw_ops.tanh_approx(x * 2) + 1, (1000,)),
    "jagged": program(lambda x, offsets: raw_ops.pad_jagged(x, offsets, 5, 60.0), (9, 96), (4, INT)),
    "flex": program(relative_bias, *HEADS),
    "flex_bwd": program(relative_bias, *HEADS, backward=True),
    "block": program(Built(lambda: models.Layer(64, 4, fused=False)), (2, 24, 64), backward=True),
    "block_sdpa": program(Built(lambda: models.Layer(64, 4)), (2, 24, 64), backward=True),
    "bf16": program(lambda x, y: F.silu(x) * y, (40, 100), (100,), dtype=BF16),
    "dropout": program(lambda x: F.dropout(x, 0.25), (64, 256), backward=True),
    "atomics": program(lambda x, rows, y: torch.index_add(x, 0, rows, y), (5, 32), (6, INT), (6, 32)),
    "welford_argmax": program(lambda x: (*torch.var_mean(x, 1), torch.argmax(x, 1)), (4, 3000)),
    "scan_sort": program(lambda x: (torch.cumsum(x, 1), *torch.sort(x, 1)), (4, 60)),
    "constants": program(constants, (50, 12)),
}


def attention(backend=None, **options):
    def attend(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q * 2, k, v, mask, **options).transpose(1, 2).flatten(2) + 1

    def with_backend(*args):
        with sdpa_kernel(backend):
            return attend(*args)

    return with_backend if backend else attend


def qkv(length=128, dim=64, groups=8):
    return (2, 8, length, dim), (2, groups, length, dim), (2, groups, length, dim)


FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
ATTENTION = {
    "causal": program(attention(is_causal=True), *qkv(), dtype=BF16, backward=True),
    "masked": program(attention(), *qkv(), (2, 1, 128, 128, torch.bool), dtype=BF16, backward=True),
    "masked_fp32": program(attention(), *qkv(100), (100, 100, torch.bool), backward=True),
    "learnt_bias": program(attention(), *qkv(100), (1, 8, 100, 100), dtype=torch.float16, backward=True),
    "grouped": program(attention(enable_gqa=True, is_causal=True), *qkv(groups=2), dtype=BF16, backward=True),
    "grouped_fp32": program(attention(enable_gqa=True), *qkv(groups=2)),
    "odd_heads": program(attention(dropout_p=0.1), *qkv(dim=20), dtype=BF16, backward=True),
    "flash": program(attention(FLASH, enable_gqa=True), *qkv(groups=2), dtype=BF16, backward=True),
    "efficient": program(attention(EFFICIENT), *qkv(), (128, 128, torch.bool), dtype=BF16),
}


def training_step():
    model = models.Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step(ids, labels):
        model(ids, labels).backward()
        optimizer.step()

    return step


def convolutions():
    layers = nn.Conv2d(16, 32, 3, padding=2, dilation=2), nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3, groups=32)
    return nn.Sequential(*layers, nn.SiLU(), nn.ConvTranspose2d(32, 8, 2, 2)).to(BF16)


TOKENS, IMAGES = (4, 512, torch.int64), (16, 3, 224, 224)
ARCHITECTURES = {
    "gpt_training_step": program(Built(training_step), TOKENS, TOKENS),
    "resnet18": program(Built(models.resnet18), IMAGES, backward=True),
    "vit": program(Built(models.VisionTransformer), IMAGES, backward=True),
}
OTHERS = {
    "gpt_odd_vocabulary": program(Built(lambda: models.Decoder(1, vocabulary=50257)), TOKENS, TOKENS, backward=True),
    "resnet18_inference": program(
        Built(lambda: models.resnet18().half().eval().requires_grad_(False)), IMAGES, dtype=torch.float16
    ),
    "convolutions": program(Built(convolutions), (4, 16, 32, 32), dtype=BF16, backward=True),
}


def dynamic(build):
    return lambda device: replace(build(device), dynamic=True)


CASES = {
    **ARCHITECTURES,
    **OTHERS,
    **{f"attention_{name}": build for name, build in ATTENTION.items()},
    **{f"attention_{name}_dynamic": dynamic(ATTENTION[name]) for name in ("causal", "masked_fp32")},
    **SMALL,
    **{f"{name}_dynamic": dynamic(build) for name, build in SMALL.items()},
}
