"""What the cpu back end promises beyond the contract: bits, bounds, hosts and processes."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import keyspan as ks
from keyspan.backends.cpu import threads as cpu_threads
from tests.support import assert_matches_reference, qkv, random_call, results, run_python, same_bits
from tools import fuzz

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
linux = pytest.mark.skipif(platform.system() != "Linux", reason="uses Linux's calls")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(30))
def test_any_thread_count_gives_the_same_bits(threads, seed):
    tensors, options = random_call(
        seed, [torch.float32, torch.bfloat16][seed % 2], lengths=(2, 300, 517)
    )
    tensors.pop("sinks", None)  # their gradient is summed by PyTorch
    runs = []
    for count in (1, 2, 7):
        threads(count)
        runs.append(results(ks.attention, tensors, **options | {"return_lse": False}))
    assert all(same_bits(run[name], runs[0][name]) for run in runs for name in run)


@pytest.mark.parametrize(("q_len", "kv_len"), [(200, 200), (3, 5000), (12, 300)])
def test_a_sequence_gives_the_same_bits_in_any_batch_and_from_any_form_of_mask(
    threads, q_len, kv_len
):
    threads(3)
    tensors, d_out = qkv(3, 2, q_len, kv_len, 24, kv_heads=1), torch.randn(3, 2, q_len, 24)
    mask = ks.causal(q_len, kv_len) & ks.padding(torch.rand(3, kv_len) < 0.98, q_len)
    together = results(ks.attention, tensors, d_out, mask=mask)
    alone = {name: x[1:2] for name, x in tensors.items()}
    for own in (mask[1], mask[1].to_dense(), mask[1].to_dense().repeat(1, 2, 1, 1)):
        got = results(ks.attention, alone, d_out[1:2], mask=own)
        assert all(same_bits(got[name], together[name][1:2]) for name in got)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "dim"), [(5, 64), (70, 33), (70, 64), (100, 200)])
def test_a_row_with_one_key_gives_its_query_no_gradient(dtype, length, dim):
    tensors, mask = qkv(1, 2, length, length, dim, dtype), ks.window(length, left=0, right=0)
    got = results(ks.attention, tensors, mask=mask)
    assert same_bits(got["out"], tensors["v"])
    assert not got["q"].any()
    assert not got["k"].any()


@pytest.mark.parametrize("seed", [361, 3328, 6941])
def test_calls_with_few_keys_that_the_long_random_run_found(seed):
    tensors, options = fuzz.call_of(seed)
    assert_matches_reference(ks.attention, tensors, **options)


@pytest.mark.parametrize("dim", [7, 64, 100])
def test_any_strides_give_the_same_bfloat16_output(dim):
    tensors = qkv(1, 2, 90, 90, dim, torch.bfloat16).values()
    turned = [x.mT.contiguous().mT for x in tensors]
    assert same_bits(ks.attention(*turned, ks.causal(90)), ks.attention(*tensors, ks.causal(90)))


def test_calls_from_several_threads():
    calls = [random_call(seed, torch.float32, lengths=(1, 200)) for seed in range(8)]

    def run(call):
        return ks.attention(**call[0], mask=call[1]["mask"])

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(run, calls * 4))
    assert all(map(same_bits, got, map(run, calls * 4)))


GUARDED = """
import ctypes, mmap, random, torch, keyspan as ks
from keyspan.functional import attention_op as op, softmax
from tests.support import random_call, random_mask, results, same_bits

protect = ctypes.CDLL(None).mprotect
protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

def guarded(x, at_end=True):
    "A copy that ends, or starts, at a page that may not be touched."
    size = x.untyped_storage().nbytes()
    if not size:
        return x
    padded_size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, padded_size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + padded_size):
        assert protect(memory.data_ptr() + page, mmap.PAGESIZE, 0) == 0
    own = memory[mmap.PAGESIZE + (padded_size - size) * at_end :][:size].view(x.dtype)
    own.copy_(x.as_strided((size // x.itemsize,), (1,), 0))
    return own.as_strided(x.shape, x.stride(), own.storage_offset() + x.storage_offset())
"""


@linux
def test_all_of_each_result_and_nothing_out_of_bounds_is_touched():
    code = """
torch.use_deterministic_algorithms(True)  # this fills new tensors with NaN
result, gradients, empty = op.empty_result, op.empty_gradients, torch.empty
for seed in range(160):
    fence = lambda x: guarded(x, seed % 4 != 0)
    op.empty_result = lambda *x: op.Result(*map(fence, result(*x)))
    op.empty_gradients = lambda *x: op.Gradients(
        *(fence(g) if torch.is_tensor(g) else g for g in gradients(*x))
    )
    softmax._empty_like = lambda x: fence(x.new_empty(x.shape))
    torch.empty = lambda *x, **named: fence(empty(*x, **named))  # scratch
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    tensors, options = random_call(seed, dtype, (1, 5, 13, 64, 75, 131), (1, 7, 16, 33, 64, 100))
    if isinstance(options["mask"], torch.Tensor):
        options["mask"] = fence(options["mask"])
    d_out = fence(torch.randn(*tensors["q"].shape[:3], tensors["v"].shape[3]).to(dtype))
    got = results(ks.attention, {n: fence(x) for n, x in tensors.items()}, d_out, **options)
    assert all(x.isfinite().all() for name, x in got.items() if name != "lse"), seed
    mask = random_mask(random.Random(seed), *d_out.shape)
    got = results(ks.masked_softmax, {"scores": d_out}, d_out, mask=mask)
    assert all(x.isfinite().all() for x in got.values()), seed
print("done")
"""
    assert run_python(GUARDED + code) == "done\n"


@linux
def test_keys_that_no_row_sees_are_not_touched():
    code = """
for q_len, dtype in ((1, torch.float32), (70, torch.float32), (70, torch.bfloat16)):
    q, (k, v) = torch.randn(1, 1, q_len, 64).to(dtype), torch.randn(2, 1, 1, 1024, 64).to(dtype)
    mask = ks.padding((torch.arange(1024) // 128 % 3 == 1)[None], q_len)
    want = results(ks.attention, {"q": q, "k": k, "v": v}, mask=mask)
    k, v = guarded(k.clone()), guarded(v.clone())
    for x in (k, v):
        for start, keys in ((0, 128), (256, 256), (640, 256)):
            assert protect(x[0, 0, start].data_ptr(), keys * 64 * x.itemsize, 0) == 0
    got = results(ks.attention, {"q": q, "k": k, "v": v}, mask=mask)
    assert all(same_bits(got[name], want[name]) for name in got)
print("done")
"""
    assert run_python(GUARDED + code) == "done\n"


@x86
@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("haswell", "+avx,+avx2,+fma,+f16c", 8), ("x86-64", "+sse2", 4)]
)
def test_narrower_vectors_pass_the_contract(name, features, lanes):
    code = f"""
    import pytest
    from keyspan.backends.cpu.host import LANES
    from tests.support import ROOT

    assert LANES == {lanes}
    paths = [ROOT / "tests/contract", ROOT / "tests/functional/test_softmax.py"]
    chosen = "(cpu or softmax) and not compiles"
    raise SystemExit(pytest.main([*map(str, paths), "-qx", "-k", chosen, "-pno:cacheprovider"]))
    """
    host = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert " passed" in run_python(code, cpu_seconds=400, env=host)


@linux
def test_forked_workers_and_ctrl_c():
    code = """
    import multiprocessing, signal, threading, torch, keyspan as ks

    torch.set_num_threads(2)
    q, mask = torch.randn(1, 2, 700, 16), ks.causal(700)
    want = ks.attention(q, q, q, mask)

    def check():
        assert (ks.attention(q, q, q, mask).numpy() == want.numpy()).all()

    def interrupt_and_check():
        try:
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                ks.attention(q, q, q, ks.causal(700))
        except KeyboardInterrupt:
            check()

    def train_on_one_thread():
        torch.set_num_threads(1)
        x = torch.ones(64, 8, 128, 4, requires_grad=True)  # enough rows for PyTorch to use threads
        ks.attention(x, x, x).sum().backward()
        assert (x.grad == 1).all()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for target in interrupt_and_check, train_on_one_thread:
        worker = multiprocessing.get_context("fork").Process(target=target)
        worker.start()
        worker.join()
        print(worker.exitcode, end=" ", flush=True)
    interrupt_and_check()
    loader = torch.utils.data.DataLoader([0, 1], num_workers=2, collate_fn=lambda _: check() or 1)
    print(sum(loader))
    """
    assert run_python(code) == "0 0 2\n"


@linux
def test_a_million_tokens_fit_in_the_memory_of_their_tensors():
    code = """
    import torch, keyspan as ks

    n = 2**20
    q, k, v = (torch.ones(1, 1, n, 16, requires_grad=True) for _ in range(3))
    mask = ks.window(n, left=63, right=0) & ks.documents(torch.arange(n)[None] // 1000)
    out = ks.attention(q, k, v, mask, bias=torch.zeros(1, 1, 1, n))
    out.sum().backward()
    print(round(out.mean().item(), 3), round(v.grad.mean().item(), 3))
    """
    assert run_python(code, memory_gb=1.5, cpu_seconds=90) == "1.0 1.0\n"


@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "kv_len", "bias"),
    [
        (2048, 1, 16, 16, (1, 1, 16, 16)),  # a bias that many sequences share
        (1, 1, 40_000, 40, (1, 1, 1, 40)),  # and many rows
        (1, 1, 20, 30_000, None),  # many keys
        (1, 1, 20, 500_000, None),
        (1, 32, 1024, 48, (1, 32, 1, 48)),  # a large group
        (1, 512, 1, 48, (1, 512, 1, 48)),
    ],
)
def test_long_sums_stay_within_twice_pytorchs_error(batch, heads, q_len, kv_len, bias):
    tensors = qkv(batch, heads, q_len, kv_len, 16, kv_heads=1)
    tensors["v"] += 1
    tensors |= {"bias": torch.randn(bias)} if bias else {}
    d_out = torch.randn(batch, heads, q_len, 16) + (q_len > 1)

    def pytorch(q, k, v, bias=None):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    exact = results(pytorch, {name: x.double() for name, x in tensors.items()}, d_out)
    theirs, ours = (results(attend, tensors, d_out) for attend in (pytorch, ks.attention))
    for name, value in exact.items():
        assert (ours[name] - value).norm() <= 2 * (theirs[name] - value).norm(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "length", "dim"), [(1, 4300, 16), (40, 300, 24)])
def test_carried_sums_are_right_hide_nan_and_keep_their_bits(threads, dtype, heads, length, dim):
    tensors = qkv(1, heads, length, length, dim, dtype, kv_heads=1)
    tensors["k"] *= torch.linspace(0.5, 2, length)[:, None]  # so that `row_max` keeps rising
    sinks_and_window = ks.valid_lengths([4], length) | ks.window(length, left=100, right=0)
    seen = torch.arange(length) % 97 != 2
    for pattern in ks.causal(length), sinks_and_window:
        mask = pattern & ks.padding(seen)
        threads(1)
        want = results(ks.attention, tensors, mask=mask)
        exact = results(ks.attention, {n: x.double() for n, x in tensors.items()}, mask=mask)
        for name, value in exact.items():
            assert (want[name] - value).norm() <= 4 * torch.finfo(dtype).eps * value.norm(), name
        spoiled = tensors | {n: tensors[n].where(seen[:, None], torch.nan) for n in "kv"}
        for count in 2, 9, 64:
            threads(count)
            got = results(ks.attention, spoiled, mask=mask)
            assert all(same_bits(got[name], want[name]) for name in want)


def test_a_first_call_from_two_threads():
    code = """
    import torch, keyspan as ks
    from concurrent.futures import ThreadPoolExecutor

    q = torch.ones(1, 1, 20, 4)
    print(*ThreadPoolExecutor().map(lambda _: ks.attention(q, q, q).mean().item(), range(2)))
    """
    assert run_python(code) == "1.0 1.0\n"


def test_calls_after_the_main_thread_has_returned():
    code = """
    import threading, torch, keyspan as ks

    def later():
        threading.main_thread().join()
        torch.set_num_threads(2)
        q = torch.ones(1, 2, 256, 16)
        print(ks.attention(q, q, q).mean().item())
        from keyspan.backends.cpu import threads

        threads.openmp = lambda: None
        print(ks.attention(q, q, 2 * q).mean().item())

    threading.Thread(target=later).start()
    """
    assert run_python(code) == "1.0\n2.0\n"


def test_an_openmp_with_only_intels_functions(threads, monkeypatch):
    threads(3)
    tensors, mask = qkv(2, 2, 200, 200, 16), ks.causal(200)
    want, team_sizes = results(ks.attention, tensors, mask=mask), []
    number, address = ctypes.c_int32, ctypes.c_void_p

    def fork(location, count, function, *passed):
        start = ctypes.CFUNCTYPE(None, *[address] * (2 + count))(function)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: start(None, None, *passed), range(team_sizes[-1])))

    library = SimpleNamespace(
        __kmpc_global_thread_num=lambda location: 0,
        __kmpc_push_num_threads=lambda location, thread, size: team_sizes.append(size),
        __kmpc_fork_call=ctypes.CFUNCTYPE(None, address, number, *[address] * 3)(fork),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(cpu_threads, "openmp", cpu_threads.openmp.__wrapped__)
    got = results(ks.attention, tensors, mask=mask)
    assert team_sizes == [3, 3]
    assert all(same_bits(got[name], want[name]) for name in want)
