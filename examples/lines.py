"""Fine-tunes distilgpt2 on lines of any length, and samples new lines. Each is compiled once.

The training step takes batches of any length up to the model's. Sampling is one compiled program
too: it reads the prompt, and then loops with a key-value cache until it draws the end token.

It needs `transformers` for the tokenizer, and downloads the 350 MB checkpoint on the first run.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import corpus
import numpy as np

import backlit as bl

IGNORED = -100
"""The label of padding."""


@dataclass(frozen=True)
class GPT2:
    """Its parameters are a dict with the names of the published checkpoint."""

    layers: int
    heads: int
    positions: int
    end_token: int

    def forward(self, params, tokens, positions, attend):
        """The last hidden state. `attend(layer, q, k, v)` takes (..., heads, length, features)."""
        linear = lambda name, x: x @ params[f"{name}.weight"] + params[f"{name}.bias"]
        norm = lambda name, x: bl.nn.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"])
        x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
        for layer in range(self.layers):
            qkv = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
            q, k, v = (
                part.reshape(*tokens.shape, self.heads, -1).swapaxes(-2, -3)
                for part in bl.split(qkv, 3, axis=-1)
            )
            attended = attend(layer, q, k, v).swapaxes(-2, -3).reshape(x.shape)
            x = x + linear(f"h.{layer}.attn.c_proj", attended)
            hidden = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
            x = x + linear(f"h.{layer}.mlp.c_proj", bl.nn.gelu(hidden, approximate="tanh"))
        return norm("ln_f", x)

    def loss(self, params, tokens, labels):
        attend = lambda _, q, k, v: bl.nn.attention(q, k, v, causal=True)
        hidden = self.forward(params, tokens, slice(tokens.shape[1]), attend)
        return bl.nn.cross_entropy(hidden @ params["wte.weight"].T, labels, IGNORED)

    def sample(self, params, prompt, key, most, top_k=40, temperature=0.8):
        """Up to `most` tokens that follow the prompt, and how many were drawn."""
        start, cache = prompt.shape[0], {}

        def draw(hidden, count):
            logits, tokens = bl.top_k(params["wte.weight"] @ hidden[-1], top_k)
            choice = bl.random.categorical(bl.random.fold_in(key, count), logits / temperature)
            return tokens[choice]

        def fill_cache(layer, q, k, v):
            cache[layer] = [bl.pad(x, ((0, 0), (0, most), (0, 0))) for x in (k, v)]
            return bl.nn.attention(q, k, v, causal=True)

        def next_token(state):
            count, drawn, cache = state
            position, cache = start + count - 1, dict(cache)

            def use_cache(layer, q, *new):
                pairs = zip(cache[layer], new)
                cache[layer] = [old.at[:, position].set(x[:, 0]) for old, x in pairs]
                return bl.nn.attention(q, *cache[layer], mask=bl.arange(start + most) <= position)

            hidden = self.forward(params, drawn[count - 1][None], position[None], use_cache)
            return count + 1, drawn.at[count].set(draw(hidden, count)), cache

        def goes_on(state):
            count, drawn, _ = state
            return (count < most) & (drawn[count - 1] != self.end_token)

        first = draw(self.forward(params, prompt, slice(start), fill_cache), 0)
        count, drawn, _ = bl.while_loop(goes_on, next_token, (1, bl.full(most, first), cache))
        return drawn, count


def load(name, target=None):
    """The model, its parameters and its tokenizer, from a hub name or a folder."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    weights = bl.load(transformers.utils.cached_file(name, "model.safetensors"), target)
    params = {
        key.removeprefix("transformer."): weight
        for key, weight in weights.items()
        if not key.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))  # masks, and a tie
    }
    model = GPT2(config.n_layer, config.n_head, config.n_positions, config.eos_token_id)
    return model, params, transformers.AutoTokenizer.from_pretrained(name)


def make_step(model, optimizer, longest, target=None):
    length = bl.Dim("length", max=longest)

    @bl.jit(target=target, donate_argnums=(0, 1), dynamic_axes={"batch": {1: length}})
    def step(params, state, batch):
        loss, grads = bl.value_and_grad(model.loss)(params, *batch)
        return *optimizer.update(params, grads, state), loss

    return step


def make_sampler(model, most, target=None, **options):
    @bl.jit(target=target, dynamic_axes={"prompt": {0: bl.Dim("n", max=model.positions - most)}})
    def sample(params, prompt, seed):
        return model.sample(params, prompt, bl.random.key(seed), most, **options)

    return sample


def batch_of(lines):
    """The tokens and their labels, padded to the longest of these lines."""
    labels = np.full((len(lines), max(map(len, lines)) - 1), IGNORED, np.int32)
    tokens = np.zeros_like(labels)
    for row, line in enumerate(lines):
        tokens[row, : len(line) - 1], labels[row, : len(line) - 1] = line[:-1], line[1:]
    return tokens, labels


def read_lines(path):
    if path is None:
        return re.findall(
            r"[A-Z][a-z ][\w ,]{20,}\.", " ".join(" ".join(corpus.topics.values()).split())
        )
    try:
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text")
    return lines or sys.exit(f"{path} has no lines to train on")


def main():
    parser = corpus.parser(__doc__, steps=100)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's reference manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--batch", type=corpus.count, default=4, help="default: %(default)s")
    parser.add_argument("--prompt", default="", help="what each sampled line starts with")
    options = parser.parse_args()
    text = read_lines(options.text)
    try:
        model, params, tokenizer = load(options.model, options.target)
    except ImportError as missing:
        sys.exit(f"This example needs {missing.name}: pip install transformers")
    end = [model.end_token]
    lines = [(end + tokenizer.encode(line) + end)[: model.positions + 1] for line in text]

    optimizer = bl.optim.AdamW(bl.optim.warmup_cosine(1e-4, options.steps // 10, options.steps))
    state, random = optimizer.init(params), np.random.default_rng(0)
    step = make_step(model, optimizer, max(map(len, lines)) - 1, options.target)

    def train(_):
        nonlocal params, state
        batch = batch_of([lines[n] for n in random.integers(len(lines), size=options.batch)])
        params, state, loss = step(params, state, batch)
        return loss

    corpus.track(range(options.steps), train)
    sample = make_sampler(model, min(100, model.positions // 2), options.target)
    prompt = np.int32(end + tokenizer.encode(options.prompt))
    for seed in range(5):
        drawn, count = sample(params, prompt, seed)
        tokens = [*prompt, *np.asarray(drawn)[: int(count)]]
        corpus.console.print(tokenizer.decode(tokens, skip_special_tokens=True), markup=False)


if __name__ == "__main__":
    corpus.run(main)
