"""Compares nox with torch and ONNX Runtime on random graphs, and prints each failure in its smallest form."""

import argparse
import math
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz import planted, shrinker
from tests.fuzz.crews import Crew
from tests.fuzz.workers import Died, Worker

_SHRUNK_OF_A_KIND = 3
_CASES_BETWEEN_REPORTS = 50


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--backend", default="c", choices=["c", "triton", "reference"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no further case is begun")
    parser.add_argument("--seed", type=int, default=random.randrange(10**12), help="of the first case; others count on")
    parser.add_argument("--per-case", type=int, default=4, help="independent graphs in one compilation")
    parser.add_argument("--steps", type=int, nargs=2, default=(3, 8), help="the fewest and the most moves of a graph")
    parser.add_argument("--large", type=float, default=0.3, help="the share of cases with a long dim")
    parser.add_argument("--moves", nargs="+", default=(), help="use only these, such as: loop state attend")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--shrink-seconds", type=float, default=20)
    parser.add_argument("--hang-seconds", type=float, default=300)
    parser.add_argument("--sanitize", action="store_true", help="run the C under AddressSanitizer and UBSan")
    parser.add_argument("--export", action="store_true", help="export to C, build with make, and call the C API")
    parser.add_argument("--gradients", action="store_true", help="compare nox.grad with torch's autograd")
    parser.add_argument("--ranks", type=int, default=1, help="split each graph at random among so many processes")
    parser.add_argument("--regions", choices=["run", "build"], help="run TensorRT's regions as ONNX; also build them")
    parser.add_argument("--planted", action="store_true", help="instead, see that the tests catch each planted fault")
    arguments = parser.parse_args()
    ways = [way for way, is_on in (("sanitized", arguments.sanitize), ("exported", arguments.export)) if is_on]
    if ways and arguments.backend != "c":
        parser.error("--sanitize and --export need --backend c")
    if arguments.ranks < 1 or (arguments.ranks > 1 and (ways or arguments.device != "cpu")):
        parser.error("--ranks needs a positive number, and does not go with --sanitize, --export or --device")
    arguments.subject = " ".join([*ways, arguments.backend])
    if arguments.ranks > 1:
        arguments.subject += f" on {arguments.ranks} ranks"
        arguments.jobs = max(arguments.jobs // arguments.ranks, 1)
    return arguments


class Hunt:
    def __init__(self, arguments):
        self.arguments, self.only = arguments, [" ".join(arguments.moves)] * bool(arguments.moves)
        self.is_interpreted = arguments.backend == "triton" and arguments.device == "cpu"
        self.failed, self.kinds, self.compared, self._lock = [], Counter(), defaultdict(Counter), threading.Lock()
        self.done, self.deadline = 0, time.monotonic() + 60 * arguments.minutes

    def checks(self, seed):
        if self.arguments.sanitize or self.arguments.export:
            return [self.arguments.subject]
        if self.arguments.regions:
            return [f"{'built ' if self.arguments.regions == 'build' else ''}regions on reference"]
        if self.arguments.ranks > 1:
            return ["reference", self.arguments.subject]
        # ONNX takes turns: an imported model costs a second build, and its kernels are much like the others.
        backend = self.arguments.backend
        if self.arguments.gradients:
            return list(dict.fromkeys([backend, "reference", *(["onnx on reference"] if seed % 4 == 0 else [])]))
        importing = {0: [f"onnx on {backend}"], 8: ["onnx on reference"]}.get(seed % 16, [])
        return list(dict.fromkeys([backend, "reference", *(["onnxruntime"] if seed % 2 == 0 else []), *importing]))

    def work(self, seeds, environment):
        settings = environment, self.arguments.hang_seconds
        with Crew(self.arguments.ranks, *settings) if self.arguments.ranks > 1 else Worker(*settings) as worker:
            for seed in seeds:
                if time.monotonic() > self.deadline:
                    return
                self.try_seed(worker, seed)
                with self._lock:
                    self.done += self.arguments.per_case
                    if self.done % (_CASES_BETWEEN_REPORTS * self.arguments.per_case) == 0:
                        print(f"{self.done} graphs done, {len(self.failed)} cases failed", flush=True)

    def try_seed(self, worker, seed):
        large = 0 if self.is_interpreted else self.arguments.large
        options = {"graphs": self.arguments.per_case, "large": large, "only": self.only}
        options["gradients"] = self.arguments.gradients
        try:
            case = worker.call("tests.fuzz.generator.generate", seed, steps=self.arguments.steps, **options)
        except Exception as error:
            self.report(seed, "the generator", f"seed {seed}", "".join(traceback.format_exception_only(error)))
            return
        for check in self.checks(seed):
            message, count = self.examine(worker, case, check)
            with self._lock:
                self.compared[check] += count
            if message and self.deadline:
                self.kinds[kind := (check, shrinker.kind(message))] += 1
                if self.kinds[kind] <= _SHRUNK_OF_A_KIND:
                    failure = lambda smaller, check=check: self.examine(worker, smaller, check)[0]  # noqa: E731
                    case, message = shrinker.shrink(case, message, failure, self.arguments.shrink_seconds)
                self.report(seed, check, case, message)
                return

    def examine(self, worker, case, check):
        try:
            if check.endswith("ranks"):
                return worker.tally(case, self.arguments.backend)
            return worker.call("tests.fuzz.checks.tally", case, check, self.arguments.device)
        except Died as death:
            return str(death), Counter()

    def report(self, seed, check, case, message):
        if not self.deadline:  # Ctrl-C ends the workers too
            return
        with self._lock:
            self.failed.append(seed)
            print(f"{case}\nFAILED in {check}: {message}\n", flush=True)


def main():
    arguments = parse()
    with tempfile.TemporaryDirectory(prefix="nox-fuzz-") as os.environ["NOX_CACHE_DIR"]:
        return planted.main(arguments.gradients) if arguments.planted else hunt(arguments)


def hunt(arguments):
    state = Hunt(arguments)
    environment = {"TRITON_INTERPRET": str(int(state.is_interpreted))}
    if arguments.sanitize:
        from tests.fuzz import sanitizers  # which imports torch

        environment = sanitizers.environment() or sys.exit("the C compiler has no sanitizer runtime; install libasan")
    count = -(-arguments.graphs // arguments.per_case)
    title = (
        f"graphs{' with gradients' if arguments.gradients else ''} from seed {arguments.seed} on {arguments.subject}"
    )
    print(f"trying {count * arguments.per_case} {title}", flush=True)
    seeds, start = iter(range(arguments.seed, arguments.seed + count)), time.monotonic()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        try:
            for job in [pool.submit(state.work, seeds, environment) for _ in range(min(arguments.jobs, count))]:
                job.result()
        finally:
            state.deadline = 0  # after Ctrl-C or an error, the other jobs end too
    print(f"{state.done} {title} in {time.monotonic() - start:.0f} s; failing seeds: {sorted(state.failed)}")
    for check, counts in state.compared.items():
        print(f"compared in {check}: {', '.join(f'{n} {kind}' for kind, n in sorted(counts.items()))}")
    return int(bool(state.failed))


if __name__ == "__main__":
    sys.exit(main())
