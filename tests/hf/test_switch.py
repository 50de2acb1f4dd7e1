import copy
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module

import keyspan.hf
from tests.hf.models import (
    NUMBERS,
    POSITIONS,
    TOKENS,
    apart,
    assert_close,
    eager,
    pair,
    skip_before,
    switched,
)
from tools.hf_sweep import checks, tiny


def snapshot(model):
    return [
        (
            sorted(vars(module)),
            module.training,
            len(module._forward_pre_hooks) + len(module._forward_hooks),
            getattr(vars(module).get("config"), "_attn_implementation", None),
        )
        for module in model.modules()
    ]


def assert_keeps_documents_apart(model, name="llama"):
    assert_close(model(TOKENS, position_ids=POSITIONS).logits, apart(eager(name)))


@pytest.mark.parametrize("name", ["llama", "t5", "gemma3"])
def test_disable_undoes_enable(name):
    model = eager(name).train()
    before, rng = snapshot(model), torch.get_rng_state()
    assert keyspan.hf.enable(keyspan.hf.enable(model)) is model
    assert {row[3] for row in snapshot(model)} == {"keyspan", None}
    assert torch.equal(torch.get_rng_state(), rng)
    assert keyspan.hf.disable(model) is model
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bloom", "it has its own attention"),
        ("mamba", "it has its own attention, or none"),
        ("got_ocr2", "its GotOcr2VisionEncoder has its own attention"),
        pytest.param("inkling2_text", "a sink for each token", marks=skip_before("5.27", "absent")),
    ],
)
def test_a_refused_model_is_left_as_it_was(name, reason):
    model = eager(name).train()
    before = snapshot(model)
    with pytest.raises(ValueError, match=reason):
        keyspan.hf.enable(model)
    assert snapshot(model) == before
    keyspan.hf.register()
    loaded = tiny.from_config("causal", model.config, "keyspan")
    for _ in range(2):
        with pytest.raises(ValueError, match=reason):
            loaded(TOKENS)


def test_a_model_too_short_to_be_checked_is_refused():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    with pytest.raises(ValueError, match="cannot take the 15 tokens"):
        keyspan.hf.enable(transformers.GPT2Model(config))


def test_a_model_whose_eager_attention_does_something_else_is_refused(monkeypatch):
    from transformers.models.llama import modeling_llama

    usual = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda m, q, *a, **k: usual(m, 3 * q, *a, **k)
    )
    with pytest.raises(ValueError, match="differs from eager"):
        switched("llama")


@pytest.mark.parametrize("thing", ["gpt2", torch.nn.Linear(2, 2)])
@pytest.mark.parametrize("switch", [keyspan.hf.enable, keyspan.hf.disable])
def test_only_models_are_taken(switch, thing):
    with pytest.raises(TypeError, match="Pass a transformers PreTrainedModel"):
        switch(thing)


def test_a_wrapper_is_switched_through():
    wrapper = keyspan.hf.enable(torch.nn.ModuleDict({"inner": eager("llama")}))
    assert_keeps_documents_apart(wrapper["inner"])


def test_loading_with_keyspan_and_saving(tmp_path):
    switched("persimmon").save_pretrained(tmp_path)
    keyspan.hf.register()
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(tmp_path).config._attn_implementation == "sdpa"
    model = load(tmp_path, attn_implementation="keyspan")
    assert_keeps_documents_apart(model, "persimmon")
    assert keyspan.hf.disable(model).config._attn_implementation == "sdpa"


def test_a_model_on_meta_is_checked_at_its_first_call():
    model = eager("lfm2")
    with torch.device("meta"):
        empty = keyspan.hf.enable(tiny.from_config("causal", model.config, "eager"))
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    for ours, theirs in zip(empty.buffers(), model.buffers(), strict=True):
        ours.copy_(theirs)
    with pytest.raises(ValueError, match="a convolution"):
        empty(TOKENS, position_ids=POSITIONS)
    assert_close(empty(TOKENS).logits, model(TOKENS).logits)


def test_a_copy_is_independent():
    model = switched("llama")
    twin = copy.deepcopy(model)
    keyspan.hf.disable(model)
    assert_keeps_documents_apart(twin)
    assert snapshot(keyspan.hf.disable(twin)) == snapshot(eager("llama"))


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_a_pickle_works_in_a_new_process(name, tmp_path):
    with torch.no_grad():
        saved = switched(name), TOKENS, NUMBERS, apart(eager(name))
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    script = """
import pickle, sys, torch
model, tokens, numbers, expected = pickle.load(open(sys.argv[1], "rb"))
logits = model(tokens, attention_mask=numbers).logits
torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)


def test_a_model_that_shares_the_config_stays_as_it_is():
    model = eager("llama")
    other = copy.deepcopy(model, {id(model.config): model.config})
    before = snapshot(other)
    keyspan.hf.enable(model)
    assert snapshot(other) == before
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    assert_keeps_documents_apart(keyspan.hf.enable(other))


@pytest.mark.parametrize("shared", ["config", "embeddings", "base model"])
def test_the_check_does_not_change_another_threads_call(shared):
    first = switched("llama")
    part = {"config": first.config, "embeddings": first.model.embed_tokens}.get(shared, first.model)
    second = eager("llama")
    if shared == "config":
        second = tiny.from_config("causal", part, "eager")
        for module in second.modules():
            if "config" in vars(module):
                module.config = part
    elif shared == "embeddings":
        second.model.embed_tokens = part
    else:
        second.model = part
    expected, results = apart(eager("llama")), []

    def call_first(*_):
        results.append(pool.submit(first, TOKENS, NUMBERS).result(60).logits)

    with ThreadPoolExecutor(1) as pool, second.lm_head.register_forward_hook(call_first):
        keyspan.hf.enable(second)
    assert len(results) > 5
    for logits in results:
        assert_close(logits, expected)


def test_only_register_installs_a_process_wide_hook():
    script = """
import pytest, torch, transformers, keyspan.hf
from torch.nn.modules import module
hooks = lambda: sum(len(x) for name, x in vars(module).items() if name.endswith("_hooks"))
config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
before, tokens = hooks(), torch.ones(1, 3, dtype=torch.long)
model = keyspan.hf.enable(transformers.GPT2Model(config))
assert hooks() == before
build = transformers.AutoModel.from_config
inheritor = build(config, attn_implementation=model.config._attn_implementation).eval()
inheritor.load_state_dict(model.state_dict())
torch.testing.assert_close(inheritor(tokens)[0], model.eval()(tokens)[0])
with pytest.raises(ValueError, match="register"):
    build(config, attn_implementation="keyspan")(tokens)
keyspan.hf.register()
build(config, attn_implementation="keyspan")(tokens)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_whose_calls_are_not_seen_is_refused():
    keyspan.hf.register()
    model = eager("lfm2")
    model.set_attn_implementation("keyspan")
    with pytest.raises(ValueError, match=r"Call keyspan.hf.enable"):
        model(TOKENS, attention_mask=NUMBERS)


def test_forward_called_directly():
    model, reference = pair("bert")
    assert_close(model.forward(TOKENS, NUMBERS).logits, apart(reference))
    assert_close(model.cls(model.bert.forward(TOKENS, NUMBERS)[0]), apart(reference))
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)


@pytest.mark.parametrize("enabled_first", [False, True])
def test_forward_replaced_by_another_library(enabled_first):
    model = switched("llama") if enabled_first else eager("llama")
    add_hook_to_module(model, ModelHook())
    replaced = model.forward
    assert_keeps_documents_apart(keyspan.hf.enable(model))
    assert_keeps_documents_apart(copy.deepcopy(model))
    assert keyspan.hf.disable(model).forward is replaced
    assert_close(model(TOKENS).logits, eager("llama")(TOKENS).logits)
    assert_keeps_documents_apart(keyspan.hf.enable(model))


def test_a_data_parallel_replica_runs_its_own_weights():
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        for name, weight in module._parameters.items():
            setattr(replica, name, None if weight is None else 2 * weight)
        return replica

    model, reference = map(replicate, pair("llama"))
    assert_close(model(TOKENS, NUMBERS).logits, apart(reference))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_dynamically_quantised_model(name):
    reference = torch.ao.quantization.quantize_dynamic(eager(name), {torch.nn.Linear})
    model = keyspan.hf.enable(copy.deepcopy(reference))
    for side in ("left", "right"):
        keep = checks.padded_mask(side)
        ours, theirs = (m(checks.tokens(2, 12), keep).logits[keep == 1] for m in (model, reference))
        exact = eager(name)(checks.tokens(2, 12), keep).logits[keep == 1]
        assert (ours - exact).norm() < 2 * (theirs - exact).norm()
    assert (model(TOKENS, NUMBERS).logits - apart(eager(name))).norm() < 0.2 * exact.norm()


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    model = switched("bert")
    with pytest.raises(ValueError, match="would keep the mask"):
        torch.jit.trace(lambda x, keep: model(x, keep).logits, (TOKENS, torch.ones_like(TOKENS)))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_call_leaves_nothing_behind(error):
    def interrupt(*_):
        raise error

    model, reference = pair("llama")
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(error):
        model(TOKENS, position_ids=POSITIONS)
    assert_close(model.model(TOKENS)[0], reference.model(TOKENS)[0])


def test_threads_do_not_see_each_others_documents():
    keyspan.hf.register()
    reference = eager("llama")
    model = tiny.from_config("causal", reference.config, "keyspan").eval()
    model.load_state_dict(reference.state_dict())
    cuts = list(range(1, 12)) * 2

    def run(cut):
        return model(TOKENS, attention_mask=1 + (torch.arange(12)[None] >= cut)).logits

    with ThreadPoolExecutor(4) as pool:
        for cut, logits in zip(cuts, pool.map(run, cuts), strict=True):
            assert_close(logits, apart(reference, lengths=(cut, 12 - cut)))


def test_torch_compile():
    torch.compiler.reset()
    model, reference = pair("llama")
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=count)
    for cut in (5, 3, 8):
        compiled_so_far = len(graphs)
        logits = compiled(TOKENS, attention_mask=1 + (torch.arange(12)[None] >= cut)).logits
        assert_close(logits, apart(reference, lengths=(cut, 12 - cut)))
    assert len(graphs) == compiled_so_far
    assert any("keyspan.attention" in graph.code for graph in graphs)
    logits.sum().backward()
    assert_close(compiled(TOKENS, position_ids=POSITIONS).logits, apart(reference))
    assert_close(compiled(TOKENS).logits, reference(TOKENS).logits)
