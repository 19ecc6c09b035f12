"""cuDNN's frontend. Graphs are built, validated and lowered by the library; only a GPU could plan and run them.

The frontend has no reference or mask builder, so the bounds are read here as its documentation words them.
"""

import pytest
import torch
from accelerator_support import check, check_exports, libraries, load, masked_attention

from attnfuzz import Unsupported


def execute(graph, tensors, workspace, handle):
    import cudnn

    (node,) = graph.nodes
    given = {port: tensors[each] for port, each in (node.inputs | node.outputs).items() if each in tensors}
    for each, x in tensors.items():
        assert (tuple(each.get_dim()), tuple(each.get_stride())) == (x.shape, x.stride())
    assert node.params.get("use_padding_mask", False) == ("seq_len_kv" in given)
    inputs = [given[name].detach().requires_grad_("dO" in given) for name in "qkv"]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    if "paged_attention_k_table" in given:
        k, v = (x[given[f"paged_attention_{name}_table"][:, 0, :, 0]].flatten(1, 2) for name, x in (("k", k), ("v", v)))
        assert k.shape[1] == node.params["paged_attention_max_seq_len_kv"]
    rows, keys = given.get("seq_len_q", q.shape[1]), given.get("seq_len_kv", k.shape[1])
    columns = torch.arange(k.shape[1])
    behind = torch.arange(q.shape[1])[:, None] - columns
    if node.params.get("diagonal_alignment") == cudnn.diagonal_alignment.BOTTOM_RIGHT:
        behind = behind + keys - rows
    visible = columns < keys
    if (left := node.params.get("diagonal_band_left_bound")) is not None:
        visible = visible & (behind < left)
    if (right := node.params.get("diagonal_band_right_bound")) is not None:
        visible = visible & (-behind <= right)
    out, lse = masked_attention(
        q, k, v, visible, node.params["attn_scale"], None, given.get("bias"), given.get("sink_token")
    )
    out, lse = out.transpose(1, 2), lse[..., None]
    results = {"O": out, "Stats": lse} if node.params.get("generate_stats") else {"O": out}
    if "dO" in given:
        # The forward node had the same options, or it would have saved something else.
        assert torch.equal(given["o"], out) and torch.equal(given["stats"], lse)
        results = dict(zip(("dQ", "dK", "dV"), torch.autograd.grad(out, inputs, given["dO"])))
    for name, result in results.items():
        assert given[name].dtype == result.dtype
        given[name].copy_(result)


def adapter(patch):
    libraries(patch)
    import cudnn

    patch.setattr(cudnn, "create_handle", lambda: None)
    patch.setattr(cudnn.pygraph, "_backend_handle_for_lowering", lambda graph, options: None)
    # Lowering hands every argument to the C++ frontend, which checks its name and type.
    patch.setattr(cudnn.pygraph, "build", lambda graph, heuristics: graph._lower_to_cpp())
    patch.setattr(cudnn.pygraph, "get_workspace_size", lambda graph: 0)
    patch.setattr(cudnn.pygraph, "execute", execute)
    return load(patch, "cudnn_graph")


def test_routes_build_valid_graphs_whose_bounds_hide_the_right_keys(monkeypatch):
    check(adapter(monkeypatch).graphs)


def test_routes_export(monkeypatch):
    check_exports(adapter(monkeypatch).graphs)


def test_a_graph_that_the_frontend_declines_is_skipped_with_its_reason(monkeypatch):
    q, k = torch.zeros(1, 1, 3, 8).half(), torch.zeros(1, 1, 2, 8).half()
    with pytest.raises(Unsupported, match="Bottom right causal mask"):
        adapter(monkeypatch).dense(q, k, k, causal=True, window=None, corner="BOTTOM_RIGHT", scale=1.0)
