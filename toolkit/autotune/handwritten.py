"""Tuning a hand-written `@triton.jit` kernel."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import torch

from toolkit._seam.tensors import tensors_in
from toolkit._seam.triton import jit
from toolkit._seam.triton.jit import Decorated
from toolkit.autotune import jobs, space
from toolkit.autotune.applying import check_names, to_kernel
from toolkit.autotune.result import Tuning
from toolkit.autotune.session import TuningSession, describe_arguments
from toolkit.autotune.settings import Settings
from toolkit.autotune.tasks.task import Pruned, Task, VariantSearch, check_grid
from toolkit.compiler.call import Call
from toolkit.compiler.state import SavedState
from toolkit.digests import digest
from toolkit.errors import ToolkitError
from toolkit.kernels.handwritten import HandWrittenKernel, KernelCopy, Pointer
from toolkit.lowering.snapshot import Snapshot
from toolkit.records.tuning import DEFAULT, Config, KernelTuning


def tune_kernel(call: Call, settings: Settings) -> Tuning:
    kernel, args, kwargs = call.fn, call.args, call.kwargs
    if settings.cuda_graphs or settings.memory_gb or (settings.passes and not settings.searches_options):
        raise ToolkitError("passes=, cuda_graphs= and memory_gb= are for a function, not a kernel. Drop them.")
    if call.backward or settings.approximate or settings.options or settings.dynamic:
        raise ToolkitError(
            "backward=, approximate=, options= and dynamic= are for a function, not a kernel. Drop them."
        )
    if settings.grid is None:
        raise ToolkitError('A kernel needs its grid: grid=lambda meta: (triton.cdiv(n, meta["BLOCK"]),), or a tuple.')
    decorated = jit.undecorate(kernel)
    copy = KernelCopy.of(decorated.function)
    arguments, fixed_options = _bind(decorated, args, kwargs)
    configs = _configs(decorated, arguments, fixed_options, kwargs, settings)
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    with TuningSession.open(settings, tensors) as session:
        check_names(decorated, arguments, configs, session.target)
        if session.gpu and not all(tensor.device == session.gpu.device for tensor in tensors):
            raise ToolkitError("A tensor argument is not on the GPU, where the kernel reads it. Move it there.")
        state = SavedState()
        state.keep(tensors if session.gpu else ())
        try:
            task = _task(decorated, copy, arguments, configs, session, state)
            session.search([[task]])
        finally:
            state.restore()
        name = decorated.function.__name__
        record = session.record([task], name=name, subject="kernel", arguments=describe_arguments(tensors))
    return Tuning(record, partial(to_kernel, record, kernel, settings.grid, kwargs), session.programs)


def _bind(decorated: Decorated, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Config]:
    """The kernel's arguments by name, and the keywords that are launch options."""
    signature: inspect.Signature = decorated.function.signature
    options = {
        name: space.read_value(name, value) for name, value in kwargs.items() if name not in signature.parameters
    }
    try:
        arguments = signature.bind_partial(*args, **{k: v for k, v in kwargs.items() if k not in options}).arguments
    except TypeError as error:
        raise ToolkitError(f"These arguments do not fit {decorated.function.__name__}: {error}.") from None
    for name, value in arguments.items():
        if (tensors_in(value) and not isinstance(value, torch.Tensor)) or hasattr(value, "block_shape"):
            raise ToolkitError(
                f"{name} holds tensors inside a tuple or a descriptor, where they cannot be restored or checked. "
                "Pass each as an argument of its own, and make descriptors with tl.make_tensor_descriptor."
            )
    return dict(arguments), options


def _configs(
    decorated: Decorated, arguments: dict[str, Any], options: Config, kwargs: Mapping[str, Any], settings: Settings
) -> list[Config]:
    given = settings.space
    if isinstance(given, Mapping):  # beside an autotune list, its axes vary each config of the list
        axes = space.read_axes(given)
        bases = {
            space.identity(c): c for c in ({k: v for k, v in c.items() if k not in axes} for c in decorated.configs)
        }
        crossed = space.product({"": list(bases) or ["{}"], **axes})
        given = [{**bases.get(str(config.pop("")), {}), **config} for config in crossed]
    elif given is None:
        given = decorated.configs
    if not isinstance(given, Sequence) or isinstance(given, str) or not 0 < len(given) <= space.MAX_CONFIGS:
        raise ToolkitError(
            'There is nothing to search. Pass space={"BLOCK": [256, 512]}, a list of up to '
            f"{space.MAX_CONFIGS:,} configs, or a kernel under triton.autotune."
        )
    configs = []
    for config in map(jit.config_values, given):
        if not isinstance(config, Mapping):
            raise ToolkitError(f"{config!r:.40} is not a config. List dicts or triton.Config objects in space=.")
        configs.append({**{name: space.read_value(name, value) for name, value in config.items()}, **options})
    configs = space.constrain(decorated.pruned(configs, arguments, dict(kwargs)), settings.constraints)
    if not configs:
        raise ToolkitError("No config meets the constraints. Loosen them, or widen the space.")
    return configs


def _task(
    decorated: Decorated,
    copy: KernelCopy,
    arguments: dict[str, Any],
    configs: list[Config],
    session: TuningSession,
    state: SavedState,
) -> Task:
    settings = session.settings
    parameters = decorated.function.signature.parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    tensors = {name: arguments[name] for name in parameters if isinstance(arguments.get(name), torch.Tensor)}
    pointers = {n: Pointer(t.dtype, t.data_ptr() % 128, t.untyped_storage().nbytes()) for n, t in tensors.items()}

    def candidate(config: Config) -> jobs.Launchable:
        derived: dict[str, Any] = {}
        try:
            for name, rule in decorated.heuristics:
                derived[name] = rule({**arguments, **config, **derived})
            meta = {**defaults, **arguments, **config, **derived}
            x, y, z = [*map(int, settings.grid(meta) if callable(settings.grid) else settings.grid), 1, 1][:3]
        except Exception as error:
            raise ToolkitError(f"The grid or a heuristic fails for {config}: {error!r:.100}. Fix it.") from error
        check_grid((x, y, z))
        if not x * y * z:
            raise Pruned("its grid is empty, so it would do nothing")
        return jobs.Launchable(
            HandWrittenKernel(copy, session.target, arguments | derived | pointers, (x, y, z)), config
        )

    name = decorated.function.__name__
    favoured = [config for config in settings.favoured.get(name, ()) if config in configs]
    search = VariantSearch(DEFAULT, space.Space.of([configs[0], *favoured], configs), candidate)
    views, buffers = jobs.describe(tensors.items(), lambda live: _buffer(live, state))
    reference = settings.reference and cloudpickle.dumps(
        partial(_run_reference, settings.reference, _without(arguments, tensors))
    )
    scalars = {
        key: KernelCopy.of(v).digest if jit.is_kernel(v) else v for key, v in _without(arguments, tensors).items()
    }
    # What is right depends on all that the reference calls and reads.
    expected = Snapshot(settings.reference).digest if settings.reference else _fingerprint(None)
    rules = [_fingerprint(settings.grid), expected, *(_fingerprint(rule) for _, rule in decorated.heuristics)]
    conditions = digest(views, scalars, pointers, decorated.zeroed, settings.tolerance, *rules)
    about = KernelTuning(
        name,
        copy.digest,
        "hand-written",
        trials=(),
        default=configs[0],
        bytes_moved=sum(view.nbytes for view in views),
        source=copy.source,
    )
    task = Task(about, [search], None, conditions, trusted=reference is not None, favoured=favoured)
    if session.gpu:
        zeroed = tuple(decorated.zeroed)
        task.job = jobs.Job(about.key, views, buffers, (), zeroed, settings.tolerance, settings.timeout_s, reference)
    return task


def _buffer(live: torch.Tensor, state: SavedState) -> jobs.Buffer:
    saved = state.saved(live)
    return jobs.Buffer(live if saved is None else saved, live)


def _without(arguments: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in their order, with None for each tensor."""
    return {name: None if name in tensors else value for name, value in arguments.items()}


def _fingerprint(rule: Any) -> object:
    """Changes when a function, or a number that it names, is edited."""
    if not inspect.isfunction(rule):
        return rule if isinstance(rule, (tuple, list)) else getattr(rule, "__name__", type(rule).__name__)
    named = inspect.getclosurevars(rule)
    numbers = {k: v for k, v in {**named.globals, **named.nonlocals}.items() if isinstance(v, (int, float, tuple))}
    code = rule.__code__
    return code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)], sorted(numbers.items())


def _run_reference(
    reference: Callable[..., Any], arguments: dict[str, Any], tensors: dict[str, torch.Tensor], writes: Sequence[int]
) -> None:
    """In the timing worker. A reference writes in place, or returns the outputs in the order of the parameters."""
    results = tensors_in(reference(*(arguments | tensors).values()))
    if all(any(result is tensor for tensor in tensors.values()) for result in results):
        return
    outputs = [tensor for place, tensor in enumerate(tensors.values()) if place in writes]
    if len(results) != len(outputs):
        raise ToolkitError(f"it returned {len(results)} tensors, and the kernel writes {len(outputs)}")
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result.reshape(output.shape))
