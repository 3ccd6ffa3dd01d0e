"""Whether a generated kernel is still right under a launch config that the user chose."""

import re

from toolkit.records.kernel import KernelRecord


def why_wrong(kernel: KernelRecord) -> str:
    """The tuner's limits, but for a block past Inductor's largest, which is right where no access can overrun."""
    if kernel.kind == "hand_written":
        return ""
    from toolkit.kernels.generated import generated_kernel
    from toolkit.kernels.limits import OPTIONS

    limits = generated_kernel(kernel.module, kernel.function).limits
    judged = {name: value for name, value in kernel.config.items() if name in (*limits.parameters, *OPTIONS)}
    for name, largest in limits.largest_blocks.items():
        if isinstance(block := judged.get(name), int) and block > largest:
            axis, judged[name] = name.removesuffix("BLOCK").lower(), largest
            masks = re.findall(rf"\b{axis}mask = (.*)", kernel.source)
            size = kernel.sizes.get(f"{axis}numel")
            if not (masks and all(f"< {axis}numel" in mask for mask in masks)) and (size is None or size % block):
                return (
                    f"it has no mask along {axis.rstrip('_')}, so {name}={block} would run past the end of its "
                    f"{f'{size:,} ' if size else ''}elements. Choose {name} up to {largest}"
                )
    reason = limits.why_illegal(judged)
    own = {name: kernel.configs[0][name] for name in judged if name in kernel.configs[0]}
    return "" if reason == limits.why_illegal(own) else reason  # what Inductor itself launches is right
