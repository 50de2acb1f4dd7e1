"""The probe runs inside a sharded model, where every pass is a collective."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import keyspan.hf
from tests.distributed.support import Crew
from tests.hf.models import POSITIONS, TOKENS, apart, eager
from tools.hf_sweep import checks, tiny


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    started = Crew(2, tmp_path_factory)
    yield started
    started.stop()


def train(loaded_with_keyspan, dtype):
    keyspan.hf.register()
    reference = eager("llama").train()
    model = tiny.from_config("causal", reference.config, "keyspan" if loaded_with_keyspan else None)
    model.load_state_dict(reference.state_dict())
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(dtype)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if not loaded_with_keyspan:
        keyspan.hf.enable(model)
    packed = {"position_ids": POSITIONS} if dist.get_rank() else {}
    for _ in range(2):
        model(TOKENS, **packed).logits.float().square().mean().backward()
    (apart(reference).square().mean() + reference(TOKENS).logits.square().mean()).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        tolerance = 1e-3 if dtype == torch.float32 else 0.1
        checks.assert_near("gradient", ours.grad.full_tensor(), theirs.grad, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loaded_with_keyspan", [False, True])
def test_only_one_rank_is_packed(crew, loaded_with_keyspan, dtype):
    crew.run(train, loaded_with_keyspan, dtype)


def train_packed(wrapper):
    """Rank 0 has padding and shared prefixes, and rank 1 has nothing to skip."""
    rows, keep = checks.grouped_batch()
    batches = [
        {"input_ids": rows, "attention_mask": keep, "labels": rows.masked_fill(keep == 0, -100)},
        dict.fromkeys(["input_ids", "labels"], TOKENS.view(2, 6)),
    ]
    reference = keyspan.hf.enable(eager("llama").train())
    model = wrapped = copy.deepcopy(reference)
    if wrapper != "fully_shard, then enable":
        keyspan.hf.enable(model, pack=True)
    if wrapper == "DDP":
        wrapped = DistributedDataParallel(model)
    else:
        for module in (model.model.embed_tokens, *model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    keyspan.hf.enable(model, pack=True)
    for _ in range(2):
        output = wrapped(**batches[dist.get_rank()])
        output.loss.backward()
    assert dist.get_rank() or not output.logits[1, -1].any()
    sum(reference(**batch).loss for batch in batches).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = ours.grad if wrapper == "DDP" else ours.grad.full_tensor()
        checks.assert_near("gradient", gradient, theirs.grad)


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard", "fully_shard, then enable"])
def test_ranks_pack_to_different_lengths(crew, wrapper):
    crew.run(train_packed, wrapper)
