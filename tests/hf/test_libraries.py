"""Programs that are written for other libraries give the stock result under `pack=True`."""

import copy

import accelerate
import datasets
import numpy as np
import peft
import pytest
import sentence_transformers
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer import losses

import keyspan.hf
from tests.hf.models import NUMBERS, TOKENS, assert_close, eager, with_head
from tools.hf_sweep import checks, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = [f"w{number}" for number in range(tiny.VOCABULARY - 3)]


def texts(count, seed, shortest=2, longest=12):
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, longest, count)
    return [" ".join(random.choice(WORDS[20:], length)) + " " for length in lengths]


@pytest.fixture
def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", model_max_length=64
    )


def settings(folder):
    return {
        "output_dir": folder, "max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd",
        "learning_rate": 0.1, "use_cpu": True, "bf16": False, "save_strategy": "no",
        "disable_tqdm": True, "report_to": "none",
    }  # fmt: skip


def watch_rows(model):
    """The batch size and length that the model's first attention projection sees in each call."""
    shapes = []
    projection = next(x for name, x in model.named_modules() if name.endswith(("k_proj", ".key")))
    projection.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    return shapes


def assert_trains_alike(model, train):
    """`train(model)` returns the trained module. Returns the shapes that both runs computed."""
    weights, shapes = [], []
    for pack in (True, False):
        own = copy.deepcopy(model)
        if pack:
            keyspan.hf.enable(own, pack=True)
        shapes.append(watch_rows(own))
        torch.manual_seed(0)
        weights.append(dict(train(own).named_parameters()))
    assert_close(*weights)
    trained = [name for name, x in weights[0].items() if x.requires_grad]
    before = dict(model.named_parameters())
    moved = (weights[0][name] - before.get(name, 0) for name in trained if "lora_A" not in name)
    assert max(change.abs().max() for change in moved) > 1e-3
    packed, padded = (sum(shape.numel() for shape in run) for run in shapes)
    assert packed < 0.9 * padded
    return shapes


def test_trainer(tokenizer, tmp_path):
    data = [tokenizer(text) for text in texts(8, 0)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def train(model):
        arguments = transformers.TrainingArguments(**settings(tmp_path), neftune_noise_alpha=5)
        transformers.Trainer(model, arguments, collator, data).train()
        return model

    assert_trains_alike(eager("llama"), train)


PROMPTS = texts(8, 1, shortest=6)
TRAINERS = {
    "SFT": ({"prompt": PROMPTS, "completion": texts(8, 2)}, {}, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": texts(8, 2), "rejected": texts(8, 3)}, {}, {}),
    "GRPO": (
        {"prompt": PROMPTS},
        {"num_generations": 4, "max_completion_length": 4},
        {"reward_funcs": lambda completion_ids, **_: [float(sum(x) % 7) for x in completion_ids]},
    ),
}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", TRAINERS)
def test_trl(name, lora, tokenizer, tmp_path):
    columns, options, extras = TRAINERS[name]
    model = eager("llama")
    model.save_pretrained(tmp_path / "start")  # DPO loads its reference model by this name
    model.config.name_or_path = str(tmp_path / "start")

    def train(model):
        config = getattr(trl, f"{name}Config")
        trainer = getattr(trl, f"{name}Trainer")(
            model=model,
            args=config(**settings(tmp_path), **options, gradient_checkpointing=lora),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]) if lora else None,
            **extras,
        )
        trainer.train()
        return trainer.model

    packed, padded = assert_trains_alike(model, train)
    if name == "GRPO":  # the four answers' prompt is computed once, in generation and in training
        assert packed[0] == (1, padded[0][1])
        assert packed[-1] <= (1, padded[-1][1] + 3 * 4)


def saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_sentence_transformers(tokenizer, tmp_path):
    base = with_head("bert", "")
    base.config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    stock = sentence_transformers.SentenceTransformer(saved(base, tokenizer, tmp_path))
    model = keyspan.hf.enable(copy.deepcopy(stock), pack=True)
    shapes = watch_rows(model)
    assert_close(model.encode(texts(8, 0)), stock.encode(texts(8, 0)))
    assert shapes == [(1, len(" ".join(texts(8, 0)).split()))]

    def train(model):
        data = datasets.Dataset.from_dict({"anchor": texts(8, 1), "positive": texts(8, 2)})
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(**settings(tmp_path))
        loss = losses.MultipleNegativesRankingLoss(model)
        sentence_transformers.SentenceTransformerTrainer(model, arguments, data, loss=loss).train()
        return model

    assert_trains_alike(stock, train)


def test_cross_encoder(tokenizer, tmp_path):
    folder = saved(with_head("bert", "SequenceClassification"), tokenizer, tmp_path)
    stock = sentence_transformers.CrossEncoder(folder)
    model = keyspan.hf.enable(copy.deepcopy(stock), pack=True)
    shapes, pairs = watch_rows(model), [(PROMPTS[0], text) for text in texts(6, 0)]
    assert_close(model.predict(pairs), stock.predict(pairs))
    assert [batch for batch, _ in shapes] == [1]


def test_pipeline(tokenizer):
    model = with_head("bert", "SequenceClassification")
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
    expected = [answer["score"] for answer in classify(texts(6, 0), batch_size=6)]
    with pytest.raises(TypeError, match="Pass its `model`"):
        keyspan.hf.enable(classify, pack=True)
    shapes = watch_rows(keyspan.hf.enable(classify.model, pack=True))
    assert_close([answer["score"] for answer in classify(texts(6, 0), batch_size=6)], expected)
    assert [batch for batch, _ in shapes] == [1]


@pytest.mark.parametrize("kind", ["mixed", "activated"])
@pytest.mark.parametrize("rows", [slice(1, 2), slice(None)], ids=["one row", "five rows"])
def test_adapters_that_treat_each_sequence_on_its_own(kind, rows):
    ids, keep = (x[rows] for x in checks.grouped_batch())
    options = {"alora_invocation_tokens": ids[0, 2:4].tolist()} if kind == "activated" else {}
    names = ["default", "__base__", "__base__", "default", "default"][: len(ids)]
    inputs = {"adapter_names": names} if kind == "mixed" else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    stock = peft.get_peft_model(eager("llama"), config).eval()
    model = keyspan.hf.enable(copy.deepcopy(stock), pack=True)
    assert_close(*(each(ids, keep, **inputs).logits[keep == 1] for each in (model, stock)))


def test_accelerate_takes_its_device_hook_off_after_enable():
    model = with_head("llama", "")
    alone = model(TOKENS[:, 5:]).last_hidden_state
    keyspan.hf.enable(accelerate.cpu_offload(model, "cpu"))
    assert_close(model(TOKENS, NUMBERS).last_hidden_state[:, 5:], alone)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(model(TOKENS, NUMBERS).last_hidden_state[:, 5:], alone)
