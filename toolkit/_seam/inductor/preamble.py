"""The imports at the top of a module that Inductor generates, by the name that each one binds."""

IMPORTS = {
    "math": "import math",
    "torch": "import torch",
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "triton_helpers": "from torch._inductor.runtime import triton_helpers",
    "libdevice": "from torch._inductor.runtime.triton_helpers import libdevice",
    "tl_math": "from torch._inductor.runtime.triton_helpers import math as tl_math",
}
