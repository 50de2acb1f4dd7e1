from keyspan.backends import cache
from tests.support import run_python


def test_no_call_compiles_after_warm():
    assert "The kernels are in" in run_python("from keyspan.cli import main; main(['warm'])")
    code = """
    import logging, sys, torch, keyspan as ks
    from tests.support import random_call, results

    logging.basicConfig(stream=sys.stdout)
    for seed in range(24):
        dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
        tensors, options = random_call(seed, dtype)
        results(ks.attention, tensors, **options)
        results(ks.masked_softmax, {"scores": tensors["q"]})
    x = torch.ones(1, 1, 2048, 8)
    ks.attention(x, x, x, ks.padding(torch.arange(2048)[None] % 3 > 0) & ks.causal(2048))
    """
    assert run_python(code) == ""


def test_warm_fails_if_it_could_not_save(keyspan, monkeypatch):
    monkeypatch.setattr(cache, "write_errors", [OSError("No space left on device")])
    code, out, err = keyspan("warm")
    assert (code, out) == (2, "")
    assert "No space left on device" in err
    assert "NUMBA_CACHE_DIR" in err
