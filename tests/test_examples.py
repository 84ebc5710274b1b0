"""The examples train as the same models do in PyTorch."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import backlit as bl

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))

import corpus  # noqa: E402
import gpt  # noqa: E402
import lines  # noqa: E402
import lstm  # noqa: E402

TEXT = corpus.Corpus()


def to_torch(params):
    return bl.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), params)


def torch_gpt_loss(model, params, tokens, labels):
    norm = lambda x, p: F.layer_norm(x, [model.width], **p)
    x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = F.linear(norm(x, block["norm1"]), **block["qkv"])
        q, k, v = qkv.unflatten(-1, (3, model.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), **block["out"])
        hidden = F.gelu(F.linear(norm(x, block["norm2"]), **block["up"]), approximate="tanh")
        x = x + F.linear(hidden, **block["down"])
    return F.cross_entropy(F.linear(norm(x, params["norm"]), **params["head"]).mT, labels)


def test_20_steps_of_the_gpt_give_pytorchs_losses(target):
    sizes, batch = ({}, 16) if target == "cpu" else ({"width": 48, "heads": 3, "length": 33}, 2)
    model = gpt.GPT(len(TEXT.alphabet), **sizes)
    params = model.init(bl.random.key(0))
    tensors = to_torch(params)
    groups = [
        {"params": [x for x in bl.tree.leaves(tensors) if x.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0), (2, 0.1))
    ]
    theirs = torch.optim.AdamW(groups, lr=3e-3)
    ours = bl.optim.AdamW(3e-3, weight_decay=0.1, decay_mask=gpt.matrices)
    step, state, losses = gpt.make_step(model, ours, target), ours.init(params), []
    for number in range(20):
        data = TEXT.batch(number, batch, model.length)
        params, state, loss = step(params, state, *data)
        theirs.zero_grad()
        expected = torch_gpt_loss(model, tensors, *(torch.tensor(x).long() for x in data))
        expected.backward()
        theirs.step()
        losses.append((float(loss), expected.item()))
    np.testing.assert_allclose(*zip(*losses), rtol=0, atol=1e-3)
    assert losses[-1][0] < losses[0][0] - 1


@pytest.mark.parametrize(
    "target, steps, hidden",
    [("cpu", 10, 24), pytest.param("cpu", 500, 256, marks=pytest.mark.slow)],
)
def test_the_lstm_ends_at_pytorchs_loss(target, steps, hidden):
    params = lstm.init(bl.random.key(0), len(TEXT.alphabet), hidden=hidden)
    tensors, module = to_torch(params), torch.nn.LSTM(64, hidden)
    ours, theirs = bl.optim.Adam(5e-3), torch.optim.Adam(bl.tree.leaves(tensors), 5e-3)
    step, state = lstm.make_step(ours, target), ours.init(params)
    memory, torch_memory = lstm.zero_memory(params, lstm.BATCH), None
    for number in range(steps):
        data = lstm.stretch(TEXT.train, number)
        params, state, memory, loss = step(params, state, memory, *data)
        tokens, labels = (torch.tensor(x).long() for x in data)
        inputs = tensors["embedding"]["weight"][tokens], torch_memory
        output, torch_memory = torch.func.functional_call(module, tensors["lstm"], inputs)
        expected = F.cross_entropy(F.linear(output, **tensors["head"]).mT, labels)
        theirs.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(bl.tree.leaves(tensors), 1.0)
        theirs.step()
        torch_memory = tuple(x.detach() for x in torch_memory)
    assert float(loss) == pytest.approx(expected.item(), rel=0.02 if steps > 10 else 1e-4)


def test_both_models_write_text():
    model = gpt.GPT(len(TEXT.alphabet), layers=1, width=8, length=6)
    written = gpt.write(model, model.init(bl.random.key(0)), TEXT, 5, "numpy", prompt="def")
    assert written.startswith("def") and len(written) == 8
    params = lstm.init(bl.random.key(0), len(TEXT.alphabet), hidden=4)
    assert len(set(lstm.write(params, TEXT, 9, "numpy"))) > 1


@pytest.fixture(scope="module")
def small_gpt2():
    """A random model of `transformers`, and the same as the example has it."""
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 32, "vocab_size": 11}
    config = transformers.GPT2Config(**sizes, initializer_range=0.4, bos_token_id=0, eos_token_id=3)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    params = {name: x.numpy() for name, x in theirs.transformer.state_dict().items()}
    return theirs, lines.GPT2(layers=2, heads=2, positions=32, end_token=3), params


def test_one_step_serves_lines_of_any_length(small_gpt2, caplog):
    theirs, model, params = small_gpt2
    optimizer, random = bl.optim.SGD(0.0), np.random.default_rng(0)
    step, state = lines.make_step(model, optimizer, 32, "cpu"), optimizer.init(params)
    caplog.set_level("DEBUG", "backlit")
    for lengths in [(2, 2), (33, 5), (7, 12)]:
        tokens, labels = lines.batch_of([random.integers(11, size=n) for n in lengths])
        params, state, loss = step(params, state, (tokens, labels))
        logits = theirs(torch.tensor(tokens)).logits
        expected = F.cross_entropy(logits.mT, torch.tensor(labels).long()).item()
        assert float(loss) == pytest.approx(expected, rel=1e-5)
    assert len([record for record in caplog.records if record.name == "backlit"]) == 1


def test_the_sampling_loop_gives_the_tokens_of_generate(small_gpt2, target):
    theirs, model, params = small_gpt2
    generate = lambda prompt, **options: theirs.generate(
        torch.tensor([prompt]), max_new_tokens=12, pad_token_id=3, **options
    )[0, len(prompt) :].tolist()
    end = generate([5])[-2]
    sample, counts = lines.make_sampler(replace(model, end_token=end), 12, target, top_k=1), set()
    for prompt in ([5], [1, 2, 4, 7], [9, 8], [*range(4, 11)] * 2):
        drawn, count = sample(params, np.int32(prompt), 0)
        assert np.asarray(drawn)[: int(count)].tolist() == generate(prompt, eos_token_id=end)
        counts.add(int(count))
    assert min(counts) < max(counts)


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, "--target=cpu", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(output.split("held-out loss:")[1].split()[0])


@pytest.mark.parametrize("flags", [(), pytest.param(["--shard"], marks=pytest.mark.slow)])
def test_a_resumed_run_has_the_same_bits(tmp_path, flags):
    options = "lamb.py", *flags, "--steps=8", "--width=8", "--length=16", "--checkpoint"
    run_example(*options, tmp_path / "whole")
    run_example(*options, tmp_path / "resumed", "--stop-after=3")
    assert bl.load(tmp_path / "resumed")["steps"] == 3
    run_example(*options, tmp_path / "resumed")
    whole, resumed = (bl.tree.leaves(bl.load(tmp_path / name)) for name in ("whole", "resumed"))
    assert [np.asarray(x).tobytes() for x in whole] == [np.asarray(x).tobytes() for x in resumed]


@pytest.mark.slow
def test_the_demo_learns():
    assert run_example("gpt.py") <= 1.5


@pytest.mark.slow
def test_16_bit_runs_end_near_the_float32_run():
    full, *halves = (
        run_example("lamb.py", f"--dtype={t}") for t in ("float32", "float16", "bfloat16")
    )
    assert halves == pytest.approx([full] * 2, rel=0.02)
