"""The warning that a model is on another worker's GPU."""

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("visible", "own", "devices", "warns"),
    [
        ("a,b", "1", ["cuda:0"], True),
        ("a,b,c,d", "2,3", ["cuda:1", "cpu"], True),
        ("a,b", "1", ["cuda:1"], False),
        ("a,b", "1", ["cpu"], False),
        ("0", "", ["cuda:0"], False),  # shared with `env CUDA_VISIBLE_DEVICES=0`
        ("0", "1", ["cuda:0"], False),  # the same, in a gang that asked for GPUs
    ],
)
def test_a_model_on_another_workers_gpu(monkeypatch, capsys, visible, own, devices, warns):
    from shoal.torch.loop.gpu_placement import warn_of_wrong_gpu

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("SHOAL_GPUS", own)
    warn_of_wrong_gpu(map(torch.device, devices))
    assert ("another worker's GPU" in capsys.readouterr().err) == warns
