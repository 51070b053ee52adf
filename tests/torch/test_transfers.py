"""Copies to and from a GPU, with a stand-in for torch's CUDA calls that records their device."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest


@pytest.mark.parametrize("direction", ["to_host", "from_host"])
def test_a_copy_makes_no_cuda_call_until_it_has_selected_the_tensors_gpu(monkeypatch, direction):
    torch = pytest.importorskip("torch")
    from shoal.torch import transfers

    selected, calls = [0], []

    class OnGpu3(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 3)

    @contextmanager
    def select(device):
        selected.append(device.index)
        yield
        selected.pop()

    def cuda_call(result):
        return lambda *args, **kwargs: calls.append(selected[-1]) or result

    tensor, host = torch.ones(2).as_subclass(OnGpu3), torch.zeros(2)
    tensor.detach = lambda: tensor
    stream = SimpleNamespace(synchronize=cuda_call(None))
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "stream", cuda_call(nullcontext()))
    monkeypatch.setattr(torch, "empty", cuda_call(host))  # which pins memory
    monkeypatch.setattr(transfers, "_upload_stream", cuda_call(stream))

    if direction == "to_host":
        transfers.to_host(tensor)
    else:
        transfers.from_host(tensor, host)
    assert tensor.tolist() == host.tolist()
    assert set(calls) == {3}
    assert selected == [0]
