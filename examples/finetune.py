"""Fine-tunes distilgpt2, unmodified, on a text file through torch.compile.

It needs PyTorch and `transformers`, and downloads the 350 MB checkpoint on the first run.
"""

import argparse
import sys
from pathlib import Path

import corpus

try:
    import torch
    import transformers
except ImportError as missing:
    sys.exit(f"This example needs {missing.name}: pip install torch transformers")


def read_tokens(path, tokenizer, length):
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(corpus.topics.values())
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * length:
        sys.exit(f"{path} has {len(tokens)} tokens, and --length {length} needs {2 * length}")
    cut = len(tokens) - max(len(tokens) // 10, length)
    return tokens[:cut], tokens[cut:]


def windows(tokens, count, length, seed):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(tokens) - length + 1, (count, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's reference manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    for name, default in {"--steps": 50, "--batch": 4, "--length": 256}.items():
        parser.add_argument(name, type=corpus.count, default=default, help="default: %(default)s")
    parser.add_argument("--budget", help="a bound on activation memory, such as 400MiB")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to keep the result")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train, held_out = read_tokens(options.text, tokenizer, options.length)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.length > (most := model.config.max_position_embeddings):
        parser.error(f"--length is at most {most} for this model")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    @torch.compile(backend="backlit", options={"memory_budget": options.budget})
    def loss_of(tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def held_out_loss():
        model.eval()
        batches = (windows(held_out, options.batch, options.length, seed) for seed in range(4))
        return sum(float(loss_of(batch)) for batch in batches) / 4

    def train_step(step):
        optimizer.zero_grad()
        loss = loss_of(windows(train, options.batch, options.length, step))
        loss.backward()
        optimizer.step()
        return loss.detach()

    before = held_out_loss()
    model.train()
    corpus.track(range(options.steps), train_step)
    corpus.console.print(f"held-out loss: {before:.3f} -> [bold]{held_out_loss():.3f}[/] a token")
    prompt = held_out[None, :8]
    sample = model.generate(prompt, max_new_tokens=60, do_sample=True, pad_token_id=0)
    corpus.console.print(tokenizer.decode(sample[0]), markup=False)
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    corpus.run(main)
