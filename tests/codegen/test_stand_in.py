"""What a model asks of the GPU that is not there, and what is said when Inductor fails."""

import types

import pytest
import torch

import toolkit as tk
from tests.support import on_target
from toolkit.processes.failures import CompileFailed

pytestmark = pytest.mark.contract


def test_the_stand_in_has_every_field_of_the_real_properties():
    fields = {name for name in dir(torch.cuda._CudaDeviceProperties) if not name.startswith("_")}
    if not fields:
        pytest.skip("this torch was built without CUDA")
    found = on_target("h100", lambda: {name: getattr(torch.cuda.get_device_properties(0), name) for name in fields})
    bytes_per_s = 2 * found["memory_clock_rate"] * 1e3 * found["memory_bus_width"] / 8
    assert bytes_per_s == pytest.approx(3.35e12, rel=0.01)  # NVIDIA's data sheet


def test_questions_about_the_gpu_break_no_graph():
    def scaled(x):
        x, properties = x.sin(), torch.cuda.get_device_properties(x.device)
        x = x * properties.multi_processor_count * (properties.memory_bus_width > 0)
        x = x + torch.cuda.get_device_capability()[0] + (torch.cuda.get_device_capability(x.device) >= (9, 0))
        x = x + ("H100" in properties.name) + (torch.cuda.mem_get_info()[1] == properties.total_memory)
        x = x + torch.accelerator.is_available()
        return x + torch.cuda.device_count() + torch.cuda.current_device() + torch.cuda.is_available()

    x = torch.randn(8)
    torch.testing.assert_close(tk.emulate(scaled, x), x.sin() * 132 + 15)
    c = tk.inspect(scaled, x, target="h100")
    assert not c.graph_breaks and not c.guesses and len(c.kernels) == 1
    with pytest.warns(UserWarning, match="not the program that it was"):
        assert any("clocks" in guess for guess in c.retarget({"arch": 86, "sms": 82}).guesses)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_device_that_was_read_from_a_tensor_follows_it(device):
    x = torch.ones(8, device=device)
    torch.compile(lambda x: x + 1, backend="eager")(x)  # Dynamo fills tables that a child inherits
    cache = types.SimpleNamespace(device=x.device)
    c = tk.inspect(lambda x: x + torch.arange(8, device=cache.device), x, target="h100")
    assert len(c.kernels) == 1 and not c.extern_calls
    assert [guess.split()[0] for guess in c.guesses] == ["cache.device"] * (device == "cpu")


@pytest.fixture
def mesh():
    from torch.distributed import destroy_process_group, device_mesh, init_process_group
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield device_mesh.init_device_mesh("cpu", (2,))
    destroy_process_group()


def test_a_tensor_parallel_model_is_inspected_on_its_shards(mesh):
    from torch.distributed.tensor import parallel

    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))
    parallel.parallelize_module(model, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
    c = tk.inspect(model, torch.randn(4, 16), target="h100", backward=True)
    assert not c.graph_breaks and all("triton" in kernel.name for kernel in c.kernels)
    assert c.graphs[0].kernels[0].record.sizes["xnumel"] == 4 * 32
    assert "all_reduce" in c.graphs[0].wrapper


def test_a_dtensor_argument_is_inspected_and_emulated_on_its_shard(mesh):
    from torch.distributed.tensor import DTensor, Shard

    local = torch.randn(4, 64)
    x = DTensor.from_local(local, mesh, [Shard(0)]).requires_grad_()
    c = tk.inspect(lambda x: (x + torch.ones_like(x)).sin(), x, target="h100", backward=True)
    assert [k.record.sizes["xnumel"] for k in c.kernels] == [256, 256]
    y = tk.emulate(lambda x: x.sin(), x, backward=True)
    assert y.placements == (Shard(0),)
    torch.testing.assert_close((y.to_local(), x.grad.to_local()), (local.sin(), local.cos()))


def test_a_real_collective_is_not_waited_for(tmp_path):
    from torch.distributed import _functional_collectives as collectives

    def summed(x):
        x = collectives.all_reduce(x.sin(), "sum", torch.distributed.group.WORLD).cos()
        torch._dynamo.graph_break()
        return x.exp()

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert any("all_reduce" in guess for guess in tk.inspect(summed, torch.ones(8), target="h100").guesses)
        with pytest.raises(CompileFailed, match="needs the other ranks"):
            tk.emulate(summed, torch.ones(8))
    finally:
        torch.distributed.destroy_process_group()


def two_graphs(x):
    x = x.cos()
    torch._dynamo.graph_break()
    return x.cumsum(0).sin()


def test_a_failure_of_inductor_names_the_node_and_the_line_and_keeps_the_graphs():
    def spoil(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cumsum.default):
            node.args = (node.args[0], 7)

    with pytest.raises(CompileFailed, match=r"(?s)^Inductor itself.*node cumsum.*line \d+: return x.cumsum") as caught:
        tk.inspect(two_graphs, torch.ones(8), target="h100", options={"post_grad_custom_post_pass": spoil})
    done, failed = caught.value.graphs
    assert "cos" in done.wrapper and "cumsum" in failed.captured and ", 7)" in failed.fx and not failed.wrapper


def test_an_error_in_the_users_pass_is_not_blamed_on_inductor():
    def broken(graph):
        raise KeyError("mine")

    with pytest.raises(CompileFailed, match=r"(?s)^KeyError.*raise KeyError") as caught:
        tk.inspect(two_graphs, torch.ones(8), target="h100", options={"post_grad_custom_post_pass": broken})
    assert "cos" in caught.value.graphs[-1].captured


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="the bug of Inductor is known in torch 2.14")
def test_a_failure_in_the_scheduler_is_traced_to_a_node():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4, "vocab_size": 128}
    model = transformers.T5Model(transformers.T5Config(**sizes, use_cache=False)).eval()

    def step(ids):
        return model(ids, decoder_input_ids=ids[:, :4]).last_hidden_state

    with pytest.raises(CompileFailed, match=r"(?s)^Inductor itself.*at the node.*: return model\(ids") as caught:
        tk.inspect(step, torch.arange(6)[None], target="h100")
    assert caught.value.graphs[-1].ir_before and caught.value.graphs[-1].passes


def test_a_write_through_a_view_of_another_rank_is_counted():
    def pooled(x):
        return torch.nn.functional.adaptive_avg_pool2d(x, 1).sin()  # torch restrides the mean in place

    x = torch.randn(2, 64, 2, 2).to(memory_format=torch.channels_last)
    c = tk.inspect(pooled, x.requires_grad_(), target="h100", backward=True)
    assert c.kernels[0].bytes_moved >= x.nbytes
