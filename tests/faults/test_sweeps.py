"""Fail the first operation of a kind, then the second, and so on until a run meets no fault.

Each run goes on correctly or stops with the true cause, loses nothing that it accepted, and leaves
no process, descriptor or file behind.
"""

import asyncio
import gc
import itertools
import json
import logging
import os
import re
import shutil
import signal
import sqlite3
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from serve import LLM, EngineError, SamplingParams, cli
from serve.errors import RequestError, UnavailableError
from tests.checkpoints import answer, random_prompt, shaken_copy
from tests.faults.injection import ERRNOS

PROMPTS = [random_prompt(40, seed) for seed in range(2)]
PARAMS = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=1)
FALSE_CAUSES = "damaged|truncated|files (have )?changed|was killed|ended with code|No such file"
LAYOUTS = {
    "inline": {},
    "worker": {"distributed_executor_backend": "mp"},
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
    "dp2": {"data_parallel_size": 2},
}
REPEATS = bool(os.environ.get("LOCKSTEP_EVERY_FAULT"))
# The product's own errors are among these. Where it lets the system's through, they must be true.
ANY_ERROR = ValueError, RuntimeError, OSError, MemoryError, sqlite3.Error
BATCH = "".join(f'{{"prompt": [{token}], "max_tokens": 3}}\n' for token in (5, 6, 7))
FAULTS = {
    "once": lambda n: range(n, n + 1),
    "twice": lambda n: range(n, n + 2 + n % 3, 1 + n % 3),  # the second is in the recovery
    "lasting": lambda n: range(n, 2**62),
}


@dataclass
class Run:
    """One attempt at a scenario."""

    faulty: object  # a context manager, within which operations fail
    kind: str
    faults: str
    folder: Path
    stopped: bool = False

    @contextmanager
    def may_stop(self, *errors):
        """The block may raise one of these, if it names the fault and blames nothing else."""
        try:
            yield
        except errors as error:
            self.check_cause(str(error))
            self.stopped = True

    def check_cause(self, message):
        assert re.search(f"{os.strerror(ERRNOS[self.kind])}|ran out of memory", message)
        assert not re.search(FALSE_CAUSES, message)


@contextmanager
def deadline(seconds=40):
    """A hang is a failure like any other."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("It hangs."))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def open_files():
    return [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]


def answers(llm):
    return [answer(each) for each in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


@cache
def expected(model, **options):
    with LLM(model, **options) as llm:
        return answers(llm)


def start_up(run, model, options):
    folder, right = shutil.copytree(model.old, run.folder / "model"), expected(model.old, **options)
    with (
        run.may_stop(*ANY_ERROR),
        run.faulty(),
        LLM(folder, kv_cache_dir=run.folder / "kv", **options) as llm,
    ):
        assert answers(llm) == right


def cached_start(run, model, options):
    """Whatever a failed start leaves of the weight cache, the next one is right."""
    options, right = options | {"weight_cache_dir": run.folder / "weights"}, expected(model.old)
    with run.may_stop(*ANY_ERROR), run.faulty(), LLM(model.old, **options) as llm:
        assert answers(llm) == right
    with LLM(model.old, **options) as llm:
        assert answers(llm) == right
    assert not list(run.folder.glob("weights/*.partial"))


def restart(run, model, options):
    """The worker of an updated engine is killed, so each fault meets a recovery."""
    folder, right = shutil.copytree(model.new, run.folder / "model"), expected(model.new, **options)
    with LLM(model.old, **options) as llm:
        llm.update_weights_from_disk(folder)
        shutil.rmtree(folder)
        victim = model.ranks.running()[-1]
        with run.may_stop(EngineError), run.faulty():
            victim.kill()
            assert answers(llm) == right
    assert not run.stopped or run.faults == "lasting"


def update(run, model, options, from_tensors=False):
    """Once the faults are over it serves the weights that it said it has, and can load them."""
    folder = shutil.copytree(model.new, run.folder / "model")
    old, new = expected(model.old, **options), expected(model.new, **options)
    with LLM(model.old, **options) as llm, run.may_stop(EngineError):
        with run.may_stop(RequestError, UnavailableError), run.faulty():
            if from_tensors:
                llm.update_weights_from_tensor(load_file(folder / "model.safetensors"))
            else:
                llm.update_weights_from_disk(folder)
        shutil.rmtree(folder)
        right = old if run.stopped else new
        assert answers(llm) == right
        llm.release_memory_occupation()
        llm.resume_memory_occupation()
        assert answers(llm) == right
        return
    assert not options or run.faults == "lasting"  # only a worker can be replaced


def tensor_update(run, model, options):
    update(run, model, options, from_tensors=True)


def tier(run, model, options):
    """The pool holds one request, so blocks go to disk and come back. A fault is only a miss."""
    right = expected(model.old, **options)
    disk = {"kv_cache_dir": run.folder, "kv_cache_memory_bytes": 3 * 3584}
    errors = ANY_ERROR if run.kind in ("spawn", "allocate") else ()  # these end the call
    if options and run.faults == "lasting" and run.kind in ("read", "write"):
        errors = (EngineError,)  # if they begin at the worker's socket, no worker can be reached
    llm = LLM(model.old, **options, **disk)
    with run.may_stop(*errors), run.faulty():
        assert [answers(llm), answers(llm)] == [right, right]
    if options and run.stopped:
        assert run.faults == "lasting"
    else:
        assert answers(llm) == right
    with run.may_stop(*errors), run.faulty(resume=True):
        llm.close()  # which writes the pool's blocks
    assert not list(run.folder.rglob("*.partial"))
    with LLM(model.old, **options, **disk) as llm:
        assert answers(llm) == right


def batch(run, model, options):
    """It resumes a file with a result, an error and a torn row. A second command completes it."""
    source, target = run.folder / "in.jsonl", run.folder / "out.jsonl"
    kept, failed, torn = whole = batch_rows(model.old)
    source.write_text(BATCH)
    target.write_text(kept + json.dumps(json.loads(failed) | {"error": {}}) + "\n" + torn[:50])
    with run.may_stop(SystemExit, *ANY_ERROR), run.faulty():
        run_batch(model.old, source, target)
    accepted = [row for row in target.read_text().splitlines(True) if '"error":null' in row]
    assert kept in accepted
    assert len(accepted) == len(whole) or run.stopped or '"error":{"' in target.read_text()
    run_batch(model.old, source, target)
    rows = target.read_text().splitlines(True)
    assert set(accepted) <= set(rows)
    assert choices(rows) == choices(whole)


def run_batch(model, source, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("serve"), "handlers", [])  # the command adds its own
        patch.setattr(logging.getLogger("serve"), "level", logging.NOTSET)
        cli.main(["batch", str(model), "-i", str(source), "-o", str(target), "--seed", "1"])


@cache
def batch_rows(model):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text(BATCH)
        run_batch(model, source, target)
        return target.read_text().splitlines(True)


def choices(rows):
    parsed = sorted(map(json.loads, rows), key=lambda row: row["custom_id"])
    return [(row["custom_id"], row["response"]["body"]["choices"]) for row in parsed]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return shaken_copy(tiny, tmp_path_factory.mktemp("trained"))


def cases():
    """Sweeps in one process are cheap. Of those with workers, the suite has a sample."""
    for kind in ERRNOS:
        for scenario in start_up, update, tensor_update, tier, restart, batch:
            if (scenario, kind) in NOT_WITH_WORKERS:
                continue
            for faults in FAULTS:
                if scenario not in (restart, batch) and (scenario, kind) not in NOT_INLINE:
                    yield case(scenario, "inline", kind, faults, large=faults != "once")
                if kind != "allocate" or faults == "once" or scenario is restart:
                    sampled = (scenario, kind, faults) in SAMPLE
                    yield case(scenario, "worker", kind, faults, large=not sampled)
    for kind in "open", "write":
        yield case(cached_start, "inline", kind, "once", large=kind == "open")
    for layout in "tp2", "pp2", "dp2":
        yield case(restart, layout, "open", "once", large=True)
        yield case(restart, layout, "spawn", "once", large=True)


def case(scenario, *rest, large):
    name = "-".join([scenario.__name__, *rest])
    return pytest.param(scenario, *rest, id=name, marks=[pytest.mark.large] * large)


NOT_WITH_WORKERS = {(update, "spawn"), (tensor_update, "spawn")}  # they have no such operation
NOT_INLINE = {(start_up, "spawn"), (update, "write")}
SAMPLE = {(restart, "open", "lasting"), (restart, "spawn", "twice"), (batch, "write", "once")}


@pytest.mark.parametrize(("scenario", "layout", "kind", "faults"), list(cases()))
def test_it_goes_on_correctly_or_stops_with_the_true_cause(
    injector, ranks, tiny, trained, tmp_path, scenario, layout, kind, faults
):
    model = SimpleNamespace(old=tiny, new=trained, ranks=ranks)
    ranks.alone = layout not in ("tp2", "pp2")
    for n in itertools.count(1):
        folder = tmp_path / str(n)
        folder.mkdir()
        run = Run(partial(injector.armed, kind, FAULTS[faults](n), REPEATS), kind, faults, folder)
        try:
            with deadline():
                scenario(run, model, LAYOUTS[layout])
            gc.collect()
            assert not ranks.running()
            assert not list(Path(tempfile.tempdir).glob("lockstep*"))
            assert not [name for name in open_files() if name.startswith(f"{folder}/")]
        except BaseException as error:
            error.add_note(f"The first fault was in {injector.operations()[n - 1 : n]}.")
            raise
        shutil.rmtree(folder)
        if len(injector.operations()) < n:
            break
    assert n > 1, "no fault was met"


@pytest.mark.usefixtures("ranks")
def test_a_batch_ends_though_the_engine_cannot_wake_its_loop(tiny, tmp_path, monkeypatch):
    """A sweep fails that write too, but it only matters if no other wake-up follows."""
    source, target, whole = tmp_path / "in.jsonl", tmp_path / "out.jsonl", batch_rows(tiny)
    source.write_text(BATCH)
    wake = asyncio.SelectorEventLoop._write_to_self

    def lossy(loop):
        if not threading.current_thread().name.startswith("lockstep"):
            wake(loop)

    monkeypatch.setattr(asyncio.SelectorEventLoop, "_write_to_self", lossy)
    with deadline():
        run_batch(tiny, source, target)
    assert choices(target.read_text().splitlines()) == choices(whole)
