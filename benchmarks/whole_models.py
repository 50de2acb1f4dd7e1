"""Whole models under `pack=True`, against the stock model, ONNX Runtime and OpenVINO.

Ratios are over the stock model with `sdpa` attention. The texts are Python's own documentation.
"""

import argparse
import copy
import functools
import tempfile
import tracemalloc
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import keyspan.hf
from benchmarks.race import race

MINI, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, GPT = "google-bert/bert-base-uncased", "distilbert/distilgpt2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSES = {
    MINI: transformers.AutoModel,
    BERT: transformers.AutoModel,
    RERANKER: transformers.AutoModelForSequenceClassification,
}
PARAGRAPHS = [p for text in topics.values() for p in text.split("\n\n") if len(p.split()) > 3]


@functools.cache
def load(name):
    """Two models on the same weights, so that where those lie in memory favours neither."""
    auto = CLASSES.get(name, transformers.AutoModelForCausalLM)
    stock = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    return {"keyspan": keyspan.hf.enable(ours, pack=True), "stock": stock}


def tokenize(name, texts, size, *pairs, longest=256):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": longest, "return_tensors": "pt"}
    starts = range(0, len(texts), size)
    columns = ([column[start : start + size] for column in (texts, *pairs)] for start in starts)
    return [dict(tokenizer(*column, **options)) for column in columns]


def peak_megabytes(run):
    """The peak of PyTorch's allocations during `run()`, plus that of NumPy's and Python's."""
    tracemalloc.start()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    _, outside_torch = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (int(torch.tensor([0, *changes]).cumsum(0).max()) + outside_torch) // 10**6


def compare(label, runners, batches, rounds=2, memory=True):
    """Race each `runner(batch)` over the batches, once all are seen to give the stock result."""
    for batch in batches:
        results = {name: runner(batch) for name, runner in runners.items()}
        keep = batch["attention_mask"].bool()
        results = {k: x[keep] if x.shape[:2] == keep.shape else x for k, x in results.items()}
        tolerance = 1e-3 * results["stock"].abs().max().item()
        for result in results.values():
            torch.testing.assert_close(result, results["stock"], rtol=0, atol=tolerance)
    del results, result

    def run_all(runner):
        for batch in batches:
            runner(batch)

    passes = {name: functools.partial(run_all, runner) for name, runner in runners.items()}
    times = race(passes, rounds, warm_up=False)
    ratios = {name: times["stock"] / seconds for name, seconds in times.items()}
    real = torch.cat([batch["attention_mask"].flatten() for batch in batches]).float().mean()
    line = f"{label} ({real:.0%} real): stock {times['stock']:.2f} s"
    line += "".join(f", {name} {ratio:.2f}×" for name, ratio in ratios.items() if name != "stock")
    if memory:
        ours, stock = (peak_megabytes(passes[name]) for name in ("keyspan", "stock"))
        line += f"; peak memory {ours} MB against {stock} MB"
    print(line, flush=True)
    return ratios


def inference(model):
    """The first output of `model`, with no gradients."""
    return torch.no_grad()(lambda batch: model(**batch)[0])


def inference_runners(name):
    return {key: inference(model) for key, model in load(name).items()}


def exported_runners(model, example):
    """ONNX Runtime and OpenVINO on the stock model, in float32 and on PyTorch's thread count."""
    import onnxruntime
    import openvino

    threads, dynamic = torch.get_num_threads(), torch.export.Dim.DYNAMIC
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        shapes = dict.fromkeys(example, (dynamic, dynamic))
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    converted = openvino.convert_model(_FirstOutput(model), example_input=example)
    compiled = openvino.compile_model(converted, "CPU", settings)

    def arrays(batch):
        return {name: x.numpy() for name, x in batch.items()}

    return {
        "ONNX Runtime": lambda batch: torch.from_numpy(session.run(None, arrays(batch))[0]),
        "OpenVINO": lambda batch: torch.from_numpy(compiled(arrays(batch))[0]),
    }


class _FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, token_type_ids, attention_mask):
        return self.model(input_ids, attention_mask, token_type_ids)[0]


def embedding():
    """An encoder on paragraphs, eager and compiled with Inductor's freezing."""
    texts = PARAGRAPHS[:256]
    orders = {"as they come": texts, "sorted by length": sorted(texts, key=len)}
    batches = {order: tokenize(MINI, ordered, 32) for order, ordered in orders.items()}
    runners = inference_runners(MINI)
    runners |= exported_runners(load(MINI)["stock"], batches["as they come"][0])
    for key, model in load(MINI).items():
        runners[f"compiled {key}"] = inference(torch.compile(model, dynamic=True))
    leads = []
    with torch._inductor.config.patch(freezing=True):
        for order, own in batches.items():
            ratios = compare(f"MiniLM-L6 embeds paragraphs {order}", runners, own)
            best_peer = max(ratio for name, ratio in ratios.items() if "keyspan" not in name)
            leads.append(ratios["compiled keyspan"] / best_peer)
    print(f"compiled keyspan over the fastest peer: geometric mean {geometric_mean(leads):.2f}×")


def training_runners(name):
    def step(model, batch):
        model.zero_grad()
        labels = batch.get(
            "labels", batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        )
        model.train()(**batch | {"labels": labels}, use_cache=False).loss.backward()
        return model.eval().model.layers[0].self_attn.q_proj.weight.grad

    return {key: functools.partial(step, model) for key, model in load(name).items()}


def fine_tuning():
    batches = tokenize(SMOL, PARAGRAPHS[300:332], 16, longest=128)
    compare("SmolLM2-135M, padded fine-tuning steps", training_runners(SMOL), batches, rounds=1)


def shared_prompt():
    """Eight answers of 48 tokens to one prompt of 256, as GRPO scores them."""
    text = tokenize(SMOL, [" ".join(PARAGRAPHS[:40])], 1, longest=256 + 8 * 48)[0]["input_ids"]
    ids = torch.cat([text[:, :256].expand(8, -1), text[0, 256:].view(8, 48)], 1)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    label = "SmolLM2-135M, 8 answers to one prompt"
    compare(f"{label}, forward", inference_runners(SMOL), [batch])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 256, -100)
    compare(f"{label}, with backward", training_runners(SMOL), [batch | {"labels": labels}], 1)


def other_batches():
    """Other texts, models and batch sizes. The ideal ratio is one over the real share."""
    texts = PARAGRAPHS[1000:1128]
    questions = ["How do I handle an exception?"] * 64
    cases = [
        ("MiniLM-L6, batches of 4", MINI, tokenize(MINI, texts, 4)),
        ("MiniLM-L6, a batch of 128", MINI, tokenize(MINI, texts, 128)),
        ("BERT-base, batches of 16", BERT, tokenize(BERT, texts[:32], 16)),
        ("MiniLM-L6 reranks 64 passages", RERANKER, tokenize(RERANKER, questions, 32, texts[:64])),
        ("distilgpt2, logits of batches of 8", GPT, tokenize(GPT, texts[:16], 8)),
    ]
    for label, name, batches in cases:
        compare(label, inference_runners(name), batches)


def nothing_to_skip():
    cases = [(MINI, 1, 16), (MINI, 16, 128), (GPT, 4, 128)]
    for name, batch, length in cases:
        ids = torch.randint(1000, 20000, (batch, length))
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]
        batches *= max(1, 1024 // ids.numel())
        label = f"{name.split('/')[1]}, nothing to skip in {(batch, length)}"
        compare(label, inference_runners(name), batches, rounds=5, memory=False)


def generation():
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    for name, size in [(SMOL, 1), (SMOL, 8), (GPT, 1)]:
        batch = tokenize(name, PARAGRAPHS[500 : 500 + size], size)[0]
        padding_first = batch["attention_mask"].argsort(dim=1, stable=True)
        batch = {key: x.gather(1, padding_first) for key, x in batch.items()}
        runners = {
            key: lambda batch, model=model: model.generate(**batch, **options).float()
            for key, model in load(name).items()
        }
        label = f"{name.split('/')[1]} generates 32 tokens for {size}"
        compare(label, runners, [batch], rounds=3, memory=False)


PARTS = [embedding, fine_tuning, shared_prompt, other_batches, nothing_to_skip, generation]


def main(names=()):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for part in PARTS:
        if not names or part.__name__ in names:
            part()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(x.__name__ for x in PARTS)}")
    main(parser.parse_args().names)
