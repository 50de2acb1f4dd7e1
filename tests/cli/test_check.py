import json
import re

import pytest
import transformers as T

from keyspan.cli import models

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": T.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "llama": T.LlamaConfig(**SMALL, intermediate_size=16),
    "bert": T.BertConfig(**SMALL, intermediate_size=16),
    "roberta": T.RobertaConfig(**SMALL, intermediate_size=16),
    "distilbert": T.DistilBertConfig(**SMALL, hidden_dim=16),
    "t5": T.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2),
    "fnet": T.FNetConfig(**SMALL, intermediate_size=16),
    "vit": T.ViTConfig(**SMALL, intermediate_size=16),
}


def save(folder, name, **settings):
    T.AutoModel.from_config(CONFIGS[name]).save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def table(out):
    return {row[0]: row[1:] for row in re.findall(r"^(\w[\w ]+?)  +(\w+) +(\w+)$", out, re.M)}


OK, CLOSED = ("ok", "ok"), ("LEAKS", "ok")
ENCODER = {"right padding": OK, "left padding": OK, "packing": CLOSED}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", {"causality": OK, **ENCODER}),
        ("llama", {"causality": OK, **ENCODER}),
        ("distilbert", ENCODER),
    ],
)
def test_the_stock_packing_leak_is_found_and_shown_gone(keyspan, tmp_path, name, expected):
    code, out, _ = keyspan("check", save(tmp_path, name))
    assert (code, table(out)) == (1, expected)
    assert "Outputs read another document" in out


@pytest.mark.parametrize(
    ("name", "settings", "causal"),
    [
        ("bert", {}, False),
        ("bert", {"is_decoder": True}, True),
        ("llama", {"is_causal": False}, False),
    ],
)
def test_causality_is_checked_where_the_config_asks_for_it(tmp_path, name, settings, causal):
    model = models.load_model(str(save(tmp_path, name, **settings)))
    assert ("causality" in models.leak_cases(model)) == causal


def test_packed_positions_start_where_the_models_own_do(keyspan, tmp_path):
    _, out, _ = keyspan("check", save(tmp_path, "roberta"))
    assert table(out)["packing"][1] == "ok"


def test_an_encoder_and_its_decoder_are_both_checked(keyspan, tmp_path):
    code, out, _ = keyspan("check", save(tmp_path, "t5"))
    assert (code, set(table(out).values())) == (0, {OK})
    assert {"encoder left padding", "decoder causality"} < set(table(out))


def test_a_leak_outside_attention_stays(keyspan, tmp_path):
    code, out, _ = keyspan("check", save(tmp_path, "fnet"))
    assert (code, table(out)["right padding"][0]) == (3, "LEAKS")


def test_a_model_that_needs_its_own_code_is_refused_and_none_of_it_runs(keyspan, tmp_path):
    marker = tmp_path / "ran"
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    save(tmp_path, "gpt2", model_type="own", auto_map=classes)
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    code, _, err = keyspan("check", tmp_path)
    assert (code, marker.exists()) == (2, False)
    assert err.endswith("it needs its own code, which is never run.\n")


@pytest.mark.parametrize(
    "key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"]
)
def test_a_config_cannot_choose_the_attention_code(tmp_path, key):
    model = models.load_model(str(save(tmp_path, "llama", **{key: "eager"})))
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)


def test_what_cannot_be_checked_gets_one_line(keyspan, tmp_path):
    (save(tmp_path / "damaged", "gpt2") / "model.safetensors").write_text("not weights")
    (tmp_path / "empty").mkdir()
    save(tmp_path / "images", "vit")
    for name in "damaged", "empty", "images", "missing\x1b[2J":
        code, out, err = keyspan("check", tmp_path / name)
        assert (code, out, err.count("\n"), err.count("\x1b")) == (2, "", 1, 0)


def test_a_missing_folder_is_called_one(keyspan, tmp_path):
    code, _, err = keyspan("check", tmp_path / "missing")
    assert (code, err.endswith("there is no such folder.\n")) == (2, True)


def test_weights_that_are_drawn_at_random_are_named(keyspan, tmp_path):
    assert "lacks" not in keyspan("check", save(tmp_path, "llama")).err
    _, _, err = keyspan("check", save(tmp_path, "llama", num_hidden_layers=2))
    assert "lacks 9 of the model's weights, such as layers.1." in err


def test_any_failure_to_switch_is_a_refusal(keyspan, tmp_path, monkeypatch):
    monkeypatch.setattr("keyspan.hf.enable", lambda model: [][0])
    code, out, _ = keyspan("check", save(tmp_path, "llama"))
    assert (code, table(out)["packing"]) == (3, ("LEAKS", "refused"))
