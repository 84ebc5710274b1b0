"""Times a training step of `transformers` models in eager PyTorch, Inductor and backlit.

Each library has a process of its own, and they take short turns on each model, so that a machine
whose speed drifts is the same to all. `models_zoo.py` has the sizes.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import charts
import machine
from harness import KEEP_PAGES, THREADS, fair_environment
from run import OURS, best_peer, milliseconds, show

GROUPS = {
    "common": ["resnet18", "mobilenetv2", "vit", "bert", "llama", "mixtral", "t5", "whisper"],
    "further": [
        *("gpt2", "gemma3", "deberta", "swin", "bart", "clip", "wav2vec2", "olmoe"),
        *("convnext", "regnet"),
    ],
}
MODELS = [name for names in GROUPS.values() for name in names]
LIBRARIES = ["eager", "inductor", "backlit"]
AVX2 = {
    "CC": "gcc -march=haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
TURNS = 12
"""Many short ones, since a shared host changes its speed within seconds."""


class Failure(Exception):
    """A worker has died. The message is the end of what it printed."""


class Worker:
    """A library's process, which is stopped between its turns, lest its idle threads spin."""

    def __init__(self, library, options, cache):
        clock = "process_time" if options.cpu_time else "perf_counter"
        script = Path(__file__).with_name("models_worker.py")
        self.command, self.process = [sys.executable, script, library, clock], None
        self.log = Path(cache, f"{library}.log")
        settings = {"BACKLIT_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        settings |= {"OMP_NUM_THREADS": str(options.threads)}
        self.environment = fair_environment(settings | ({} if library == "backlit" else KEEP_PAGES))

    def ask(self, request):
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    self.command, env=self.environment, stderr=log, **pipes
                )
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("{"):
                self.process.send_signal(signal.SIGSTOP)
                return json.loads(line)
        self.close()
        raise Failure(self.log.read_text()[-2000:])

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None


def measure(name, workers, options):
    """The model's record in each library that can run it."""
    records = {}
    for library, worker in workers.items():
        try:
            records[library] = worker.ask(name) | {"times": []}
        except Failure as failure:
            print(f"{library} failed on {name}:\n{failure}", file=sys.stderr)
    for _ in range(TURNS):
        for library, record in records.items():
            record["times"] += workers[library].ask(options.seconds / TURNS)["times"]
    for record in records.values():
        record["median"] = statistics.median(record["times"])
    if "backlit" in records:
        records["backlit"] |= workers["backlit"].ask("kernels")
    return records


def objection(record):
    """Why a library's time does not count, if so."""
    if not record.get("agrees", True):
        return f"its gradients are off by {record['error']:.1e}"
    return "; ".join(record.get("fallbacks", ()))


def ratio(records):
    """backlit's speed over that of the better peer. None unless both count."""
    times = {library: x["median"] for library, x in records.items() if not objection(x)}
    ours = times.pop("backlit", None)
    return min(times.values()) / ours if ours and times else None


def report(name, records, count):
    times = ", ".join(f"{library} {milliseconds(x['median'])} ms" for library, x in records.items())
    print(f"{name}: {times}" + (f": {gain:.2f}" if (gain := ratio(records)) else ""), flush=True)
    for library, record in records.items():
        if reason := objection(record):
            print(f"  {library} does not count: {reason}", flush=True)
    if not (count and (kernels := records.get("backlit", {}).get("kernels"))):
        return
    rows = [
        [
            *(x["name"][:48], str(x["launches"]), milliseconds(x["seconds"])),
            *(f"{x[key] / x['seconds'] / 1e9:.0f}" if x[key] else "" for key in ("flops", "bytes")),
            x["source"][:64],
        ]
        for x in kernels[:count]
    ]
    title = f"all kernels: {milliseconds(sum(x['seconds'] for x in kernels))} ms"
    show(title, ["kernel", "launches", "ms", "GFLOP/s", "GB/s", "source"], rows)


def row_of(name, records, limits):
    def cell(library, key, spell):
        return spell(records[library][key]) if library in records else ""

    row = [name, *(cell(library, "median", milliseconds) for library in LIBRARIES)]
    row += [f"{gain:.2f}" if (gain := ratio(records)) else ""]
    row += [cell("eager", "flops", lambda flops: milliseconds(flops / limits.flops))]
    return row + [cell(library, "first", "{:.1f}".format) for library in LIBRARIES[1:]]


def summarize(results, limits):
    header = ["ms a step", "eager", "Inductor", "backlit", "times the better", "floor"]
    header += ["first call, s: Inductor", "backlit"]
    for group, names in GROUPS.items():
        names = list(filter(results.get, names))
        rows = [row_of(name, results[name], limits) for name in names]
        if gains := [gain for name in names if (gain := ratio(results[name]))]:
            mean = f"{statistics.geometric_mean(gains):.2f}"
            rows.append([f"geometric mean of {len(gains)}", "", "", "", mean])
        if rows:
            show(f"{group} models; {limits}", header, rows)


def draw(path, results, workloads, limits):
    groups = {
        f"{group} models, through torch.compile": {
            name: gain for name in names if (gain := ratio(results.get(name, {})))
        }
        for group, names in GROUPS.items()
    }
    if workloads:
        timed, ours = json.loads(workloads.read_text())["results"], next(iter(OURS))
        groups["workloads, native"] = {
            name: best_peer(records) / records[ours]["median"] for name, records in timed.items()
        }
    charts.ratios(path, {title: bars for title, bars in groups.items() if bars}, limits.name)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, known = parser.add_argument, [*GROUPS, *MODELS]
    add("names", nargs="*", metavar="model", help=f"by default, all; of {', '.join(known)}")
    add("--libraries", nargs="*", choices=LIBRARIES, default=LIBRARIES, help="those to run")
    add("--seconds", type=float, default=2, help="to time each model for, in each library")
    add("--kernels", type=int, default=5, help="how many of backlit's slowest to show")
    add("--avx2", action="store_true", help="give every library AVX2, and nothing wider")
    add("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    add("--json", type=Path, metavar="FILE", help="keeps the results; what it has is not run again")
    add("--again", action="store_true", help="run again what the JSON file has")
    add("--cache", metavar="FOLDER", help="for compiled code; by default a new, empty one")
    add("--chart", type=Path, metavar="FILE.svg")
    add("--workloads", type=Path, metavar="FILE", help="from run.py --json, to add to the chart")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(known)}")
    options.names = [name for each in options.names or GROUPS for name in GROUPS.get(each, [each])]
    options.threads = 1 if options.cpu_time else THREADS
    return options


def main():
    options = parse_options()
    os.environ.update(AVX2 if options.avx2 else {})
    method = {key: getattr(options, key) for key in ("threads", "avx2", "cpu_time")}
    kept = {"method": method, "results": {}}
    if options.json and options.json.exists():
        kept = json.loads(options.json.read_text())
        if kept["method"] != method:
            sys.exit(f"{options.json} was measured with {kept['method']}; name another file")
    if "machine" not in kept:
        clock = time.process_time if options.cpu_time else time.perf_counter
        kept["machine"] = machine.cpu(options.threads, clock)._asdict()
    results, limits = kept["results"], machine.Machine(**kept["machine"])
    with tempfile.TemporaryDirectory() as empty, ExitStack() as stack:
        Path(cache := options.cache or empty).mkdir(parents=True, exist_ok=True)
        workers = {
            library: stack.enter_context(closing(Worker(library, options, cache)))
            for library in options.libraries
        }
        for name in options.names:
            records = results.setdefault(name, {})
            due = {key: x for key, x in workers.items() if options.again or key not in records}
            for library in due:
                records.pop(library, None)
            records |= measure(name, due, options)
            if options.json:
                options.json.write_text(json.dumps(kept))
            if due:
                report(name, records, options.kernels)
    summarize(results, limits)
    if options.chart:
        draw(options.chart, results, options.workloads, limits)


if __name__ == "__main__":
    main()
