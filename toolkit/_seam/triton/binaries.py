"""What Triton's compiler produced for a kernel, and NVIDIA's tools as Triton finds them."""

import contextlib
import io
import warnings
from dataclasses import dataclass
from typing import Any

import triton

from toolkit.records.kernel import STAGES


@dataclass(frozen=True)
class CompilerOutput:
    """A CompiledKernel as data that can be pickled. `cubin` is empty for an AMD GPU."""

    name: str
    stages: dict[str, str]
    cubin: bytes
    shared_bytes: int
    warps: int
    _target: Any
    _options: dict[str, Any]

    def assemble(self, ptx: str) -> tuple[bytes, str]:
        """The cubin for this PTX, built as the kernel's own was, and the assembler's log."""
        from torch._inductor.runtime import compile_tasks  # seconds that the tuner's workers can do without

        compile_tasks._set_triton_ptxas_path()
        backend = triton.compiler.make_backend(self._target)
        with warnings.catch_warnings(action="ignore"):
            options = backend.parse_options(dict(self._options))
        with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
            triton.knobs.nvidia.dump_ptxas_log = True
            return backend.make_cubin(ptx, {}, options, self._target.arch), log.getvalue()


def output_of(compiled: Any) -> CompilerOutput:
    meta, stages = compiled.metadata, {name: compiled.asm[name] for name in STAGES if name in compiled.asm}
    options = {name: value for name, value in meta._asdict().items() if name in ("enable_fp_fusion", "ptx_options")}
    cubin = b"" if meta.target.backend == "hip" else compiled.asm["cubin"]
    return CompilerOutput(compiled.name, stages, cubin, meta.shared, meta.num_warps, meta.target, options)


def tool_path(name: str) -> str:
    """Of "cuobjdump" or "nvdisasm"."""
    return getattr(triton.knobs.nvidia, name).path
