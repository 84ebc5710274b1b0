"""Jobs whose sizes vary from call to call. All but `gpt` download a published model.

gpt       one program for all lengths, beside a static one for each
sample    the compiled sampling loop of examples/lines.py, beside reading its weights once
generate  distilgpt2's `generate` through torch.compile, beside eager PyTorch
trainer   Hugging Face's `Trainer` on distilbert with dynamic padding, beside eager PyTorch
"""

import argparse
import json
import logging
import logging.handlers
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import machine
import numpy as np
import workloads
from harness import KEEP_PAGES, THREADS, fair_environment

import backlit as bl

LENGTHS = 130, 256, 700, 1024
NEW_TOKENS = 64
SHORTEST, LONGEST = 9, 128


def medians(calls, runs):
    """The median seconds of each call, timed in turns after a warm-up."""
    seconds = [[] for _ in calls]
    for _ in range(1 + runs):
        for call, own in zip(calls, seconds):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in seconds]


def gpt(options):
    from on_backlit import Layers

    workload = replace(workloads.find("gpt"), length=max(LENGTHS))
    nn, optimizer = Layers(bl, bl.scan, bl.checkpoint), bl.optim.AdamW(**workloads.ADAMW)

    def train(params, state, batch):
        value, grads = bl.value_and_grad(lambda p: workload.loss(nn, p, *batch))(params)
        return *optimizer.update(params, grads, state), value

    def stepper(function):
        params = bl.device_put(workload.data()[0], "cpu")
        held = [params, optimizer.init(params)]

        def step(batch):
            *held[:], loss = function(*held, batch)
            return float(loss)

        return step, lambda batch: function.compile(*held, batch).stats.arena_bytes / 2**20

    jit = lambda **more: bl.jit(train, target="cpu", donate_argnums=(0, 1), **more)
    axes = {"batch": {1: bl.Dim("length", max=max(LENGTHS))}}
    (static, static_arena), (varying, arena) = stepper(jit()), stepper(jit(dynamic_axes=axes))
    tokens = workload.data()[1]
    for length in LENGTHS:
        batch = [np.ascontiguousarray(x[:, :length]) for x in tokens]
        assert abs(static(batch) - varying(batch)) < 1e-3
        theirs, ours = medians([lambda x=batch, f=f: f(x) for f in (static, varying)], options.runs)
        print(f"gpt at {length}: {ours * 1e3:.0f} ms, {ours / theirs:.2f} of the static program's")
    ours, theirs = arena(batch), static_arena(batch)
    print(f"arena: {ours:.0f} MiB, {ours / theirs:.2f} of the static program's at the bound")
    budget = f"{int(0.6 * ours)}MiB"
    step, fitted = stepper(jit(dynamic_axes=axes, memory_budget=budget))
    (seconds,) = medians([lambda: step(batch)], 1)
    print(f"under a budget of {budget}: {fitted(batch):.0f} MiB, {seconds * 1e3:.0f} ms")


def sample(options):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import lines

    model, params, tokenizer = lines.load("distilbert/distilgpt2", "cpu")
    sampler = lines.make_sampler(replace(model, end_token=-1), NEW_TOKENS, "cpu")
    prompt = np.int32(tokenizer.encode("The compiler"))
    (seconds,) = medians([lambda: sampler(params, prompt, 0)], options.runs)
    weights = sum(4 * x.size for name, x in params.items() if name != "wpe.weight")
    token = seconds / NEW_TOKENS
    print(f"a token: {token * 1e3:.2f} ms")
    for reads_only, kind in ((True, "reads alone"), (False, "reads and writes")):
        rate = machine.cpu(THREADS, reads_only=reads_only).bandwidth
        times = f"{token * rate / weights:.2f} of reading the weights once"
        print(f"  {times} at {rate / 1e9:.0f} GB/s, the rate of {kind}")


def generate_job(compiles, options):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if compiles:
        model.compile(backend="backlit")
    prompt = torch.tensor([[464, 17050, 2753, 257, 1430, 290]])
    settings = {"do_sample": False, "pad_token_id": 0, "min_new_tokens": NEW_TOKENS}
    run = lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, **settings)
    start = time.perf_counter()
    tokens, first = run()[0].tolist(), time.perf_counter() - start
    return {"result": tokens, "seconds": {"first": first, "warm": medians([run], options.runs)[0]}}


def trainer_job(compiles, options):
    import transformers

    transformers.set_seed(0)
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    if compiles:
        model.compile(backend="backlit")
    sentences = re.split(r"(?<=[.:]) ", " ".join(" ".join(topics.values()).split()))
    encoded = tokenizer(sentences, truncation=True, max_length=LONGEST).input_ids
    rows = [
        {"input_ids": tokens, "label": int("object" in sentence)}
        for tokens, sentence in zip(encoded, sentences)
        if len(tokens) >= SHORTEST
    ]
    seconds = {}

    class Clock(transformers.TrainerCallback):
        def on_evaluate(self, arguments, state, control, **_):
            seconds[f"{state.global_step} steps"] = time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=8,
            eval_strategy="steps",
            eval_steps=min(100, options.steps),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = {"train_dataset": rows[:403], "eval_dataset": rows[403:446]}  # last batches of 3
        trainer = transformers.Trainer(
            model, arguments, processing_class=tokenizer, callbacks=[Clock()], **data
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
    return {"result": round(loss, 3), "seconds": seconds}


JOBS = {"generate": generate_job, "trainer": trainer_job}


def work(options):
    """Runs one job with one library, in this process."""
    compiles = logging.handlers.BufferingHandler(1 << 20)
    logging.getLogger("backlit").setLevel(logging.INFO)
    logging.getLogger("backlit").addHandler(compiles)
    record = JOBS[options.jobs[0]](options.worker == "backlit", options)
    count = sum(each.levelno == logging.INFO for each in compiles.buffer)
    print(json.dumps(record | {"compiles": count}))


def beside_eager(job, options):
    records = {}
    for library, settings in (("eager", KEEP_PAGES), ("backlit", {})):
        flags = [f"--worker={library}", f"--steps={options.steps}", f"--runs={options.runs}"]
        with tempfile.TemporaryDirectory() as cache:
            environment = fair_environment({"BACKLIT_CACHE_DIR": cache, **settings})
            command = [sys.executable, __file__, job, *flags]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{job} failed with {library}:\n{done.stderr[-3000:]}")
        records[library] = json.loads(done.stdout.splitlines()[-1])
    eager, ours = records.values()
    results = (
        "equal" if ours["result"] == eager["result"] else f"{ours['result']}, {eager['result']}"
    )
    print(f"{job}: {ours['compiles']} compiles; backlit's and eager's results: {results}")
    for name, seconds in ours["seconds"].items():
        theirs = eager["seconds"][name]
        print(f"  {name}: {seconds:.2f} s, {seconds / theirs:.2f} of eager's {theirs:.2f} s")


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all")
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=300, help="of Trainer; default: %(default)s")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    native = {"gpt": gpt, "sample": sample}
    if unknown := [job for job in options.jobs if job not in native | JOBS]:
        parser.error(f"there is no job {unknown[0]}")
    for job in options.jobs or native | JOBS:
        native[job](options) if job in native else beside_eager(job, options)


if __name__ == "__main__":
    main()
