import numpy as np
import pytest
import torch
import torch.distributed as dist

import keyspan as ks
from keyspan.distributed import Layout, attention
from keyspan.distributed.agreement import control_device
from tests.distributed.support import last_rank, whole_attention
from tests.support import assert_matches_reference, qkv


def still_in_step():
    assert_matches_reference(whole_attention, qkv(1, 2, 20, 20, 8), mask=ks.causal(20))


def other_masks():
    n, cells = 300, ks.causal(300).to_dense()
    cells[..., 200, 100], cells[..., 200, 250] = False, True  # the same shape and row counts
    for odd, error, message in [
        (ks.Mask.from_dense(cells), ValueError, "disagree on the mask"),
        (ks.causal(n + 1), ValueError, r"disagree on the mask.*\(1, 1, 301, 301\)"),
        (ks.causal(n) & ks.valid_lengths([n, n], n), ValueError, "disagree on the mask"),
        (ks.causal(n, n + 1), ValueError, "q_len equal to kv_len"),
        (cells, TypeError, "mask is a Tensor"),
        (None, TypeError, "mask is a NoneType"),
    ]:
        for odd_one in (last_rank(), dist.get_rank() == 0):
            with pytest.raises(error, match=message):
                Layout(odd if odd_one else ks.causal(n))
    Layout(ks.Mask.from_dense(ks.causal(n).to_dense()) if last_rank() else ks.causal(n))
    still_in_step()


def test_ranks_that_disagree_on_the_mask_all_raise(on_ranks):
    on_ranks(other_masks)


def masks_with_holes():
    keep = torch.arange(80).view(2, 40) % 3 > 0
    shared, other = ks.padding(keep), ks.padding(keep.roll(1, 1))
    listed = ks.Mask.from_dense(shared.to_dense())
    assert shared.nbytes < listed.nbytes
    assert Layout(listed if last_rank() else shared).mask.equal(shared)
    with pytest.raises(ValueError, match="disagree on the mask"):
        Layout(other if last_rank() else shared)


def test_equal_masks_agree_however_they_are_stored(on_ranks):
    on_ranks(masks_with_holes)


def other_inputs():
    mask = ks.valid_lengths([30, 20], 30)
    layout, other = Layout(mask), Layout(~mask)
    whole = qkv(2, 4, 30, 30, 8, kv_heads=2)
    shards = {name: layout.shard(x) for name, x in whole.items()}
    q, k, v = shards.values()
    for odd, error, message in [
        ({"q": whole["q"]}, ValueError, "q is .* layout.shard"),
        ({"v": v[:, :, 1:]}, ValueError, "v is .* layout.shard"),
        ({"k": None}, TypeError, "k is a NoneType"),
        ({"q": q[0]}, ValueError, "q has 3 axes"),
        ({"k": k.double()}, TypeError, "k is torch.float64"),
        ({"k": k[..., :4]}, ValueError, "q and k one dim"),
        ({"q": q[:, :3]}, ValueError, "divisor"),
        ({"q": q[:1], "k": k[:1], "v": v[:1]}, ValueError, "the layout's mask is"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"sinks": torch.zeros(3)}, ValueError, "one logit per query head"),
        ({"scale": "1"}, TypeError, "scale is a str"),
        ({"layout": other}, ValueError, "disagree on the mask"),
        ({"k": k[:, :1], "v": v[:, :1]}, ValueError, r"disagree on k.*\(2, 1, shard, 8\)"),
        ({"v": v[..., :4]}, ValueError, "disagree on v"),
        ({"q": q.half(), "k": k.half(), "v": v.half()}, ValueError, "disagree on the dtype"),
        ({"v": v.clone().requires_grad_()}, ValueError, "disagree on v.*with a gradient"),
        ({"scale": 0.5}, ValueError, "disagree on scale: rank 0 has None, and rank . has 0.5"),
        ({"softcap": 30}, ValueError, "disagree on softcap"),
        ({"sinks": torch.zeros(4)}, ValueError, "disagree on sinks"),
    ]:
        with pytest.raises(error, match=message):
            attention(**shards | {"layout": layout} | (odd if last_rank() else {}))
    with pytest.raises(ValueError, match="disagree on sinks"):
        attention(q, k, v, layout, sinks=torch.zeros(4) + last_rank())
    with pytest.raises(ValueError, match=r"^softcap is 0"):
        attention(q, k, v, layout, softcap=0)
    with pytest.raises(TypeError, match="layout is a Mask"):
        attention(q, k, v, mask)
    attention(q, k, v, layout, scale=[1, np.float32(1), torch.tensor(1.0)][dist.get_rank()])
    still_in_step()


def test_one_rank_with_other_input_makes_all_raise(on_ranks):
    on_ranks(other_inputs)


def other_modes_and_calls():
    layout = Layout(ks.causal(30))
    x = layout.shard(torch.randn(1, 2, 30, 8)).requires_grad_()
    with torch.set_grad_enabled(last_rank()), pytest.raises(ValueError, match="no gradient"):
        attention(x, x, x, layout)
    with torch.autocast("cpu", enabled=last_rank()), pytest.raises(ValueError, match="autocast"):
        attention(x, x, x, layout)
    with pytest.raises(ValueError, match="disagree on the function called"):
        layout.gather(x) if last_rank() else attention(x, x, x, layout)
    for odd in (x[:, :1], x.double(), x.detach()):
        with pytest.raises(ValueError, match="disagree on x"):
            layout.gather(odd if last_rank() else x)
    message = (
        "^x is" if last_rank() else f"^Rank {dist.get_world_size() - 1} refused its input: x is"
    )
    with pytest.raises(ValueError, match=message):
        layout.gather(x[:, :, 1:] if last_rank() else x)
    still_in_step()


def test_one_rank_in_another_mode_or_call_makes_all_raise(on_ranks):
    on_ranks(other_modes_and_calls)


@pytest.mark.parametrize(
    ("config", "device"),
    [("cpu:gloo,cuda:gloo", "cpu"), ("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")],
)
def test_small_messages_go_where_the_group_takes_them(monkeypatch, config, device):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert control_device(None) == torch.device(device)
