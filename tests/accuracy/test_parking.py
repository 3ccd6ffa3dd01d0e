import pytest
import torch

from toolkit.diagnosis.parking import CHUNK_BYTES, Parked, reusing_memory


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[3:, 1::2], lambda x: x[:1].expand(7, -1)])
def test_a_parked_tensor_comes_back_with_its_values_and_strides(dtype, view):
    tensor = view(torch.randn(CHUNK_BYTES // 4096 + 1, 1031).relu().to(dtype))
    fetched = Parked(tensor).fetch()
    assert torch.equal(fetched, tensor)
    assert fetched.stride() == tensor.stride()


def test_memory_is_reused_only_once_its_tensor_is_dropped():
    first, second, third = torch.randn(3, CHUNK_BYTES // 2 + 1)
    with reusing_memory():
        kept, dropped = Parked(first), Parked(second)
        del dropped
        later = Parked(third)
        assert torch.equal(kept.fetch(), first)
        assert torch.equal(later.fetch(), third)
