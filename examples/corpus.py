"""What the examples share: their text, its batches, and a progress bar.

The text is Python's own reference manual, which comes with the interpreter.
"""

import argparse
import sys
from pydoc_data.topics import topics

import numpy as np
from rich import progress
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

import backlit as bl

console = Console(highlight=False)


class Corpus:
    """The text as character numbers. Its last tenth is held out."""

    def __init__(self):
        text = "\n".join(topics.values())
        self.alphabet = sorted(set(text))
        tokens = self.encode(text)
        cut = len(tokens) * 9 // 10
        self.train, self.held_out = tokens[:cut], tokens[cut:]

    def encode(self, text):
        numbers = {character: number for number, character in enumerate(self.alphabet)}
        return np.array([numbers[character] for character in text], np.int32)

    def decode(self, tokens):
        return "".join(self.alphabet[token] for token in tokens)

    def batch(self, step, size, length):
        """Random windows, and the character after each of theirs. They depend on `step` alone."""
        starts = np.random.default_rng(step).integers(len(self.train) - length, size=size)
        windows = self.train[starts[:, None] + np.arange(length + 1)]
        return windows[:, :-1], windows[:, 1:]

    def held_out_loss(self, loss, size, length):
        """The mean of `loss(x, y)` over every held-out character. Padding has the label -100."""
        padding = -(len(self.held_out) - 1) % (size * length)
        xs = np.pad(self.held_out[:-1], (0, padding)).reshape(-1, size, length)
        ys = np.pad(self.held_out[1:], (0, padding), constant_values=-100).reshape(xs.shape)
        losses = [float(loss(x, y)) for x, y in zip(xs, ys)]
        return float(np.average(losses, weights=(ys >= 0).sum(axis=(1, 2))))


def track(steps, train_step, quiet=False):
    """Calls `train_step(step)`, which returns the loss, under a progress bar."""
    columns = (
        progress.TextColumn("training"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, disable=quiet, auto_refresh=False) as bar:
        task = bar.add_task("compiling", total=len(steps))
        bar.refresh()
        for done, step in enumerate(steps, 1):
            loss = train_step(step)
            if done % 10 == 1 or done == len(steps):  # reading the loss waits for the device
                bar.update(
                    task, completed=done, description=f"loss {float(loss):.3f}", refresh=True
                )


def report(loss, sample=None):
    console.print(f"held-out loss: [bold]{loss:.3f}[/] nats a character")
    if sample:
        console.print(Panel(Text(sample), title="sample", title_align="left", expand=False))


def count(text):
    """An argument that is a positive integer."""
    if int(text) < 1:
        raise ValueError
    return int(text)


def parser(description, steps):
    result = argparse.ArgumentParser(description=description.splitlines()[0])
    result.add_argument("--steps", type=count, default=steps, help="default: %(default)s")
    result.add_argument("--target", choices=["cuda", "cpu", "cuda-sim", "numpy"])
    return result


def run(main):
    try:
        main()
    except (bl.Error, OSError) as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
