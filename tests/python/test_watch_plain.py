"""`watch` on PyTorch code that is not transformers'."""

import os

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.attend, self.scale = torch.nn.Linear(32, 96), sdpa, None

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v, is_causal=True, scale=self.scale).transpose(1, 2).flatten(2)


def test_two_runs_part_inside_the_layer_that_has_another_scale():
    model, x = torch.nn.Sequential(Block(), Block(), Block()), torch.randn(2, 9, 32)
    with attnfuzz.watch(model) as first:
        model(model(x))
    assert [(call.step, call.layer, call.outcome) for call in first] == [(i // 3, i % 3, "right") for i in range(6)]
    assert model[0].attend is sdpa is torch.nn.functional.scaled_dot_product_attention and not model._forward_hooks
    with attnfuzz.watch(model, layers=[1]) as fewer:
        model(model(x))
    with pytest.raises(ValueError, match="do not make the same calls"):
        attnfuzz.compare(first, fewer)
    model[1].scale = 0.26
    with attnfuzz.watch(model) as second:
        model(model(x))
    with pytest.raises(AssertionError, match=r"(?s)layer 1 .*inside attention.*behaves\s+as\s+0.26"):
        attnfuzz.compare(first, second)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_every_form_of_call_is_read_as_its_library_means_it():
    q, k, v = torch.randn(3, 2, 4, 9, 16)
    slopes, blocks = torch.rand(4), create_block_mask(lambda b, h, i, j: i + b >= j, 2, None, 9, 9, device="cpu")
    with attnfuzz.watch() as calls:
        sdpa(q[0], k[0], v[0], torch.rand(9, 9) > 0.3)
        sdpa(q[0, 0], k[0, 0], v[0, 0], torch.rand(9, 9).round())
        sdpa(q[None, :, :, :5], k[None, :1], v[None, :1], is_causal=True)
        sdpa(q, k[:, :2], v[:, :2], torch.randn(2, 1, 1, 9), scale=0.5, enable_gqa=True)
        torch.nn.MultiheadAttention(16, 2)(q[0], k[0], v[0], need_weights=False)
        flex_attention(q, k, v, lambda score, b, h, i, j: score.tanh() - slopes[h] * (i - j), blocks)
        with torch.autocast("cpu", torch.bfloat16):
            sdpa(q, k, v)
    assert [call.outcome for call in calls] == ["right"] * 7, calls.record["text"]


def test_a_real_fault_of_a_kernel_and_one_before_it_are_found():
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    with attnfuzz.watch() as calls:
        sdpa(q, k, v, is_causal=True, scale=-1.0)
    assert "not finite, though the inputs are" in calls.first_wrong.detail
    with attnfuzz.watch() as calls:
        sdpa(q / 0, k, v)
    assert "before attention" in calls.first_wrong.detail


def test_a_block_that_tests_nothing_is_an_error():
    x = torch.randn(1, 2, 9, 16)
    with pytest.raises(ValueError, match="no attention call was seen"), attnfuzz.watch():
        (x @ x.mT).softmax(-1) @ x
    with pytest.raises(ValueError, match="dropout is on"), attnfuzz.watch():
        sdpa(x, x, x, dropout_p=0.5)
    with pytest.raises(ValueError, match="invalid value 'exact'"), attnfuzz.watch(precision="exact"):
        pytest.fail("the model was run")
    with attnfuzz.watch() as calls:
        sdpa(x, x, x)
        sdpa(x, x, x, dropout_p=0.5)
    with pytest.raises(ValueError, match="1 call: not judged"):
        calls.assert_right()


def test_a_long_run_keeps_only_its_first_calls():
    x = torch.randn(1, 2, 64, 16)
    with attnfuzz.watch(keep=200_000) as calls:
        for _ in range(200):
            sdpa(x, x, x)
    assert len(calls) == 200 and sum(file.stat().st_size for file in os.scandir(calls.folder)) < 300_000
    assert "4 in a column" in str(calls)
    with pytest.warns(UserWarning, match="(?s)in the first .* of 200 .*raise `keep`"):
        attnfuzz.compare(calls, calls)
    with attnfuzz.watch(keep=200_000) as other:
        for step in range(200):
            sdpa(x, x, x, is_causal=step == 150, scale=-1.0 if step == 150 else None)
    with pytest.raises(AssertionError, match="step 150, inside attention"):
        attnfuzz.compare(calls, other)
