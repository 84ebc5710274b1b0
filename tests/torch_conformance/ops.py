"""Runs the samples of PyTorch's `op_db` and `module_db` through the back end.

An entry is one op or module in one type. It has *crashed* or is *wrong* if any of its samples is,
unless PyTorch's own `aot_eager` back end fails on that sample too. Otherwise it has *fallen back*
if any part of a sample ran in PyTorch, and is else *compiled*.

The last line gives the share of `op_db`'s f32 entries that compile, apart from those of linear
algebra (named `linalg.*`, or in need of LAPACK), those named `fft.*` or `special.*`, and those with
a sample that has a complex or a sparse tensor, or draws random numbers.
"""

import argparse
import functools
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.testing._internal import common_methods_invocations as op_tests
from torch.testing._internal.common_device_type import skipCPUIfNoLapack
from torch.testing._internal.common_modules import module_db

from .compare import Call, compiler, difference, in_f64, observe, tensors_in
from .survey import Survey
from .workers import each_in_a_process

VERDICTS = ("compiled", "fallen back", "wrong", "crashed")
BATCH = 24
"""Samples that are compiled as one function, since a compile has a large fixed cost."""
OPEN_TIES = ("topk", "kthvalue", "msort")
"""PyTorch does not say which of several equal elements these pick."""

# The samples of random ops set the seed, which Dynamo cannot trace. `observe` sets it for them.
op_tests.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def without_ties(x):
    """Distinct integers in the shape of `x`, or as many neighbouring bfloat16s."""
    ranks = torch.randperm(x.numel()).view(x.shape)
    distinct = (ranks + 0x2000).short().view(x.dtype) if x.dtype == torch.bfloat16 else ranks
    return distinct.to(x.dtype).requires_grad_(x.requires_grad)


@dataclass(frozen=True)
class Entry:
    info: object
    dtype: torch.dtype

    @property
    def name(self):
        return getattr(self.info, "full_name", None) or self.info.name

    def __str__(self):
        return f"{self.name} {str(self.dtype).removeprefix('torch.')}"

    @property
    def is_counted(self):
        """Whether it is part of the share that compiles, as far as its description tells."""
        if self.dtype != torch.float32 or not hasattr(self.info, "sample_inputs"):
            return False
        is_apart = self.name.startswith(("linalg.", "fft.", "special."))
        return not (is_apart or skipCPUIfNoLapack in self.info.decorators)

    def calls(self):
        info, dtype = self.info, self.dtype
        torch.manual_seed(0)
        if hasattr(info, "sample_inputs"):
            with_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(
                "cpu"
            )
            samples = info.sample_inputs("cpu", dtype, with_gradients and dtype.is_floating_point)
            has_values = "empty" not in info.name and not info.name.startswith("resize")
            given = (
                without_ties if info.name in OPEN_TIES and dtype != torch.float32 else lambda x: x
            )
            return [Call(info.op, (given(x.input), *x.args), x.kwargs, has_values) for x in samples]
        calls = []
        for training in [True, False] if info.train_and_eval_differ else [True]:
            for sample in info.module_inputs_func(info, "cpu", dtype, True, training=training):
                made, given = sample.constructor_input, sample.forward_input
                if given is not None:
                    module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                    if info.is_lazy:
                        module(*given.args, **given.kwargs)
                    calls.append(Call(module, given.args, given.kwargs))
        return calls


def entries(dtypes):
    for dtype in dtypes:
        yield from (Entry(x, dtype) for x in op_tests.op_db if dtype in x.supported_dtypes("cpu"))
        if dtype.is_floating_point:
            yield from (Entry(x, dtype) for x in module_db)


@dataclass
class Outcome:
    samples: int = 0
    left: set = field(default_factory=set)
    """What ran in PyTorch."""
    failures: list = field(default_factory=list)
    """Each is a verdict, the sample's number and a description."""
    shared_failures: list = field(default_factory=list)
    """The same, for the samples on which `aot_eager` fails too."""
    is_plain: bool = True
    """Whether no sample is complex, sparse or random."""

    @property
    def verdict(self):
        found = {verdict for verdict, *_ in self.failures} | {VERDICTS[bool(self.left)]}
        return max(found, key=VERDICTS.index)


def check(entry, settings, most=None):
    """Runs the entry's samples, or a seeded choice of `most` of them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        numbered = list(enumerate(entry.calls()))
        if most is not None and len(numbered) > most:
            numbered = random.Random(str(entry)).sample(numbered, most)
        samples = [(at, *pair) for at, call in numbered if (pair := _with_eager(call))]
    outcome = Outcome(len(samples), is_plain=all(_is_plain(*sample[1:]) for sample in samples))
    if settings.survey:
        return _surveyed(samples, outcome)
    for start in range(0, len(samples), BATCH):
        batch = samples[start : start + BATCH]
        if len(batch) == 1 or _failure(batch, "backlit", settings, outcome.left, whole=True):
            for sample in batch:
                _check_alone(sample, settings, outcome)
    return outcome


def _is_plain(call, seen):
    tensors = tensors_in(seen)
    return not call.is_random and all(
        x.layout == torch.strided and not x.is_complex() for x in tensors
    )


def _surveyed(samples, outcome):
    survey = Survey()
    for number, call, _ in samples:
        try:
            with warnings.catch_warnings(action="ignore"):
                survey.run(call.fresh())
        except Exception as error:  # PyTorch's decompositions expect its fake tensors
            outcome.shared_failures.append(("not surveyed", number, repr(error)))
        outcome.failures += [("crashed", number, fault) for fault in survey.faults]
        survey.faults.clear()
    outcome.left = survey.left
    return outcome


def _with_eager(call):
    """The call and what eager PyTorch makes of it: forward only if need be, or else None."""
    for attempt in (call, call.fresh(torch.Tensor.detach)):
        try:
            if attempt is not call:
                for x in attempt.state():
                    x.requires_grad_(False)
            (seen,) = observe([attempt])
        except Exception:
            continue
        attempt.is_random = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
        attempt.has_values &= not attempt.is_random
        return attempt, seen
    return None


def _check_alone(sample, settings, outcome):
    failure = _failure([sample], "backlit", settings, outcome.left, whole=True)
    whole = not (failure and failure[0] == "untraced")
    if not whole:
        outcome.left.add("what Dynamo does not trace")
        failure = _failure([sample], "backlit", settings, outcome.left, whole=False)
    if failure:
        is_shared = _failure([sample], "aot_eager", settings, set(), whole)
        found = outcome.shared_failures if is_shared else outcome.failures
        found.append((failure[0].replace("untraced", "crashed"), sample[0], failure[1]))


def _failure(samples, name, settings, left, whole):
    notes = []
    try:
        with warnings.catch_warnings():
            compile = compiler(
                name, settings.target, notes, fullgraph=whole, dynamic=settings.dynamic
            )
            observed = observe([call for _, call, _ in samples], compile)
    except Exception as error:
        is_dynamos = isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)
        return "untraced" if is_dynamos else "crashed", f"{type(error).__name__}: {error}"
    finally:
        left.update(re.sub("backlit cannot compile |; that runs.*", "", note) for note in notes)
    for ours, (_, call, eager) in zip(observed, samples):
        exact = functools.cache(functools.partial(in_f64, call))
        if problem := difference(ours, eager, call.has_values, exact):
            return "wrong", problem
    return None


def _print(entry, outcome):
    print(f"{entry}: {outcome.verdict}", *sorted(outcome.left)[:6], sep="; ")
    for note, found in [("", outcome.failures), (" as in aot_eager", outcome.shared_failures)]:
        for verdict, number, text in found[:3]:
            print(f"    sample {number} {verdict}{note}: {' '.join(text.split())[:400]}")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of entries, such as 'gather int64'")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--survey", action="store_true", help="only find what falls back, in f32")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--entries", type=int, help="a seeded choice of so many (default: all)")
    parser.add_argument("--samples", type=int, help="most for each entry in f32 (default: all)")
    parser.add_argument("--others", type=int, default=2, help="most in bf16 and in int64")
    options = parser.parse_args()
    has_others = options.others and not options.survey
    dtypes = [torch.float32] + [torch.bfloat16, torch.int64] * bool(has_others)
    chosen = [x for x in entries(dtypes) if re.search(options.pattern, str(x))]
    chosen = [x for x in chosen if x.is_counted or not options.survey]
    if options.entries is not None:
        chosen = random.Random(0).sample(chosen, min(options.entries, len(chosen)))
    most = lambda x: options.samples if x.dtype == torch.float32 else options.others
    counts = {dtype: Counter() for dtype in dtypes}
    counted = {}
    work = lambda entry: check(entry, options, most(entry))
    for entry, outcome in each_in_a_process(work, chosen, options.jobs):
        outcome = outcome or Outcome(failures=[("crashed", "?", "the process died")])
        if outcome.samples or outcome.failures:
            shared = len(outcome.shared_failures)
            counts[entry.dtype].update({outcome.verdict: 1}, samples=outcome.samples, shared=shared)
            _print(entry, outcome)
            if entry.is_counted and outcome.is_plain:
                counted[entry.name] = outcome.verdict == "compiled"
    for dtype, count in counts.items():
        verdicts = ", ".join(f"{count[name]} {name}" for name in VERDICTS)
        samples = f"{count['samples']} samples, of which {count['shared']} fail in aot_eager too"
        print(f"{dtype}: {verdicts}; {samples}")
    if counted:
        whole, others = sum(counted.values()), (name for name in counted if not counted[name])
        print("Not whole:", ", ".join(others))
        print(
            f"{whole} of {len(counted)} counted entries compile whole: {whole / len(counted):.1%}"
        )
    return any(count["wrong"] or count["crashed"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
