import pytest
import torch

import toolkit as tk


def test_on_the_cpu_it_says_so_and_shows_a_wrong_result(tmp_path):
    result = tk.bench(
        {"right": torch.sin, "off": lambda x: 1.01 * x.sin()}, torch.randn(100, dtype=torch.float64), rounds=3
    )
    assert result["off"].difference == pytest.approx(0.01) and result["right"].timing.samples == 3
    assert "wall clock, caches warm" in repr(result) and result.table().bandwidth_share.isna().all()
    loaded = tk.load(result.save(tmp_path / "b.json"))
    assert repr(loaded) == repr(result).replace("Measured", "Recorded") and loaded.plot()._repr_png_()


def test_a_nan_in_one_result_alone_is_an_infinite_difference():
    x = torch.tensor([1.0, -1.0])
    result = tk.bench({"log": torch.log, "same": torch.log, "abs": lambda x: x.abs().log()}, x, rounds=1)
    assert (result["same"].difference, result["abs"].difference) == (0, float("inf"))


@pytest.mark.parametrize(
    "call", [([torch.sin], torch.ones(1)), ({}, torch.ones(1)), ({"f": torch.sin}, torch.ones(1, device="meta"))]
)
def test_what_cannot_be_timed_is_refused(call):
    with pytest.raises(tk.ToolkitError, match="tk.bench"):
        tk.bench(*call)


@pytest.mark.gpu
@pytest.mark.parametrize("cold_l2", [True, False])
def test_on_a_gpu_it_counts_bytes_and_says_whether_l2_was_cold(cold_l2):
    x, row = torch.randn(1024, 256, device="cuda"), torch.randn(256, device="cuda").expand(1024, 256)
    result = tk.bench({"add": torch.add}, x, row, cold_l2=cold_l2)
    assert (
        result.record.bytes_moved == 2 * x.nbytes + 1024 and result.record.platform.card == torch.cuda.get_device_name()
    )
    assert ("L2 cold" in repr(result)) == cold_l2
