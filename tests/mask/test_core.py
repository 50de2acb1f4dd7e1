"""A mask as a PyTorch value: immutable, saved, collated, mapped, and blind to global settings."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

import keyspan as ks
from keyspan import Mask, convert
from keyspan.mask import builders
from tests.masks import assert_is, composed


def examples():
    """The masks in `data/masks_v1.pt`: one span a row, several, and shared rows."""
    return {
        "sentences": ks.valid_lengths([4, 2, 0], 5) & ks.causal(5),
        "gaps": ~ks.window(3, 6, left=1, right=0),
        "holes": ks.padding(torch.arange(40) % 3 != 0),
    }


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def attend(mask):
    """The output and gradient of attention under `mask`, on fixed inputs."""
    draw = torch.Generator().manual_seed(0)
    q, k = (torch.randn(mask.shape[0], 2, n, 8, generator=draw) for n in mask.shape[2:])
    out = ks.attention(q.requires_grad_(), k, k, mask)
    return torch.stack([out, *torch.autograd.grad(out.sum(), q)])


def test_polarity_and_additive_form():
    future = torch.ones(3, 3, dtype=torch.bool).triu(1)
    assert Mask.from_blocked(future).equal(ks.causal(3))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        want = torch.zeros(1, 1, 3, 3, dtype=dtype).masked_fill(future, -torch.inf)
        torch.testing.assert_close(ks.causal(3).to_additive(dtype), want, rtol=0, atol=0)


def test_it_is_immutable():
    for name, mask in examples().items():
        for result in (mask.to_dense(), mask.row_counts(), mask.key_counts(), *mask.to_spans()):
            result.zero_()
        alias = mask
        alias &= ~mask
        with pytest.raises(AttributeError):
            mask.shape = (1, 1, 1, 1)
        with pytest.raises(TypeError):
            mask[0] = False
        assert mask.equal(examples()[name])


TRIPS = {
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "torch.save": saved_and_loaded,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "clone": lambda mask: pytree.tree_map(torch.clone, mask),
    "detach": lambda mask: pytree.tree_map_only(torch.Tensor, torch.detach, [mask, 1])[0],
    "to": lambda mask: pytree.tree_map_with_path(lambda _, x: x.to("cpu", copy=True), mask),
    "share_memory": lambda mask: pytree.tree_map(torch.Tensor.share_memory_, mask),
    "pin_memory": lambda mask: pin_memory({"mask": mask})["mask"],
}


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_it_survives(trip):
    for mask in examples().values():
        cells, want = mask.to_dense(), attend(mask)
        assert_is(back := trip(mask), cells)
        assert torch.equal(attend(back), want)
        assert trip(mask.to("meta")).device.type == "meta"
    assert trip(ks.causal(0, 3)).shape == (1, 1, 0, 3)


def test_device():
    far = ks.causal(3).to("meta")
    assert far.to_dense().is_meta
    assert (ks.full(3) & far).device == (~far)[0].device == torch.device("meta")
    assert_is(far.to("cpu"), ks.causal(3).to_dense())
    assert saved_and_loaded(ks.causal(3), map_location="cpu").device == torch.device("cpu")


def test_format_version_1_loads():
    loaded = torch.load(Path(__file__).parents[1] / "data" / "masks_v1.pt")
    assert loaded.keys() == examples().keys()
    for name, mask in examples().items():
        assert_is(loaded[name], mask.to_dense())


def load(state):
    mask = Mask.__new__(Mask)
    mask.__setstate__(state)
    return mask


def test_other_formats_are_refused():
    state = ks.causal(3).__getstate__()
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        load(state | {"version": 3})
    data = state["spans"]
    wrong = [None, data.long(), data.bfloat16(), data[None], data[:0], data.to_sparse()]
    for damaged in (None, {}, state | {"device": None}, *(state | {"spans": x} for x in wrong)):
        with pytest.raises(ValueError, match="damaged"):
            load(damaged)


@pytest.mark.parametrize("name", [*examples(), "clipped"])
def test_damage_is_refused_or_leaves_a_sound_mask(name):
    masks = examples() | {"clipped": examples()["holes"] & ks.causal(40)}
    state = masks[name].__getstate__()
    for place in range(len(state["spans"])):
        with pytest.raises(ValueError, match="damaged"):
            load(state | {"spans": state["spans"][:place]})
        for value in (-(2**31), -1, 0, 1, 4, 41, 2**31 - 1):
            data = state["spans"].clone()
            data[place] = value
            try:
                mask = load(state | {"spans": data})
            except ValueError:
                continue
            assert Mask.from_spans(*mask.to_spans(), mask.shape[3]).equal(mask)


@pytest.mark.parametrize(
    "change", [torch.Tensor.half, torch.neg, torch.Tensor.neg_, lambda x: x[1:]]
)
def test_a_map_that_damages_the_spans_is_caught(change):
    with pytest.raises(ValueError, match="damaged"):
        attend(pytree.tree_map(change, ks.causal(9)))


@pytest.mark.parametrize("inference", [False, True])
def test_a_leaf_is_read_as_it_is_now(inference):
    masks = ks.causal(5), ks.full(5)
    with torch.inference_mode(inference):
        stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *masks)
        first, second = (pytree.tree_map(lambda x, i=i: x[i], stacked) for i in range(2))
        assert [first.density, second.density, first.density] == [0.6, 1, 0.6]
        pytree.tree_map(torch.Tensor.copy_, first, masks[1])
        assert first.density == 1


class Sentences(torch.utils.data.Dataset):
    keep = torch.arange(40) % torch.tensor([[50], [2], [3], [1], [7]]) != 0

    def __len__(self):
        return len(self.keep)

    def __getitem__(self, index):
        return {"index": index, "mask": ks.padding(self.keep[index])}


@pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes|fork)")
@pytest.mark.parametrize("start", [None, "fork"])
def test_a_data_loader_joins_masks(start):
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = list(DataLoader(Sentences(), batch_size=3, pin_memory=True, **workers))
    assert len(batches) == 2
    for batch in batches:
        assert_is(batch["mask"], Sentences.keep[batch["index"], None, None].expand(-1, 1, 40, 40))


def test_collation_of_any_masks():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(30):
        masks, cells = zip(*(composed(rng, 2, 20, 30, 1) for _ in range(3)), strict=True)
        heads = max(x.shape[1] for x in cells)
        assert_is(default_collate(masks), torch.cat([x.expand(-1, heads, -1, -1) for x in cells]))
    with pytest.raises(ValueError, match="padded length"):
        default_collate([ks.causal(3), ks.causal(4)])


def everything():
    ids = convert.ids_from_lengths([[2, 3], [4]])
    made = [
        builders.neighborhood(2, 3, size=3),
        builders.block_diffusion(2, 4),
        ks.documents(ids)[[1, 0], :, 1:],
        ks.documents(convert.ids_from_eos([5, 1, 5], 1)),
        ks.documents(convert.ids_from_cu_seqlens(convert.to_cu_seqlens(ids))),
        ks.documents(convert.ids_from_positions([0, 1, 0])),
        Mask.from_mask_mod(lambda b, h, i, j: j <= i, 2, 1, 3),
        Mask.from_spans([[[[0, 2]]]], [[[[1, 3]]]], 3),
        ks.prefix_lm([1, 2], 3) | ~ks.padding([0, 1, 1], rows=True),
        ks.valid_lengths([2], 3) & ks.causal(3, offset=[0, 1]),
        builders.chunked(2, 3) | builders.dilated(2, 3, left=1, right=1),
        builders.tree([-1, 0, 0]) & builders.shared_prefix([0, 1, 2], pad=2),
        builders.global_tokens([0, 1, 0]),
    ]
    blocks = made[0].to_block_mask(2).to_dense
    return [(m.to_additive(), saved_and_loaded(m).to_spans(), m.row_counts()) for m in made], blocks


def test_global_settings_neither_matter_nor_change():
    want, random_state = everything(), torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            got = everything()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close((got[0], got[1]()), (want[0], want[1]()), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_made_and_first_used_under_inference_mode():
    with torch.inference_mode():
        made = [*examples().values(), *saved_and_loaded(examples()).values()]
        made += [pytree.tree_map(torch.detach, mask) for mask in examples().values()]
        for mask in made:
            q, k = (torch.ones(mask.shape[0], 1, n, 8) for n in mask.shape[2:])
            ks.attention(q, k, k, mask)
    for mask, fresh in zip(made, [*examples().values()] * 3, strict=True):
        assert torch.equal(attend(mask), attend(fresh))


def test_threads_share_a_mask():
    holes = examples()["holes"]

    def attend_in_window(left):
        return attend(holes), attend(holes & ks.window(40, left=left, right=0))

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(attend_in_window, range(24)))
    torch.testing.assert_close(got, [attend_in_window(left) for left in range(24)], rtol=0, atol=0)
