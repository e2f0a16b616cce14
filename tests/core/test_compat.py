import pytest
import torch

from fx.runtime import compat


def test_queries_return_false_if_torch_lacks_private_function(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_is_in_bad_fork")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert not compat.is_cuda_unusable_after_fork()
    assert not compat.has_avx512_bfloat16()


def test_tensor_version_counts_in_place_writes():
    assert compat.get_tensor_version(torch.zeros(1).add_(1).add_(1)) == 2
    with torch.inference_mode():
        assert compat.get_tensor_version(torch.zeros(1).add_(1)) == 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_convolution_matches_separate_operators():
    x = torch.randn(1, 16, 4, 4).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(16, 16, 3, 3), torch.randn(16)
    conv_arguments = ([1, 1], [1, 1], [1, 1], 1)
    operands = (x, compat.pack_onednn_weight(weight, conv_arguments, x.shape), bias, conv_arguments)
    expected = torch.conv2d(x, weight, bias, padding=1)
    actual = compat.run_onednn_convolution(*operands, relu=False)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    actual = compat.run_onednn_convolution(*operands, relu=True, shortcut=x.clone())
    torch.testing.assert_close(actual, (expected + x).relu(), atol=1e-3, rtol=0)
