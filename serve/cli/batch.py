"""Answer a file of requests. Run it again to resume."""

import argparse
import asyncio
import logging
import reprlib
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from serve.api.batch.entries import Entry, read_entries
from serve.api.batch.progress import ProgressBar
from serve.api.batch.results import OutputFile
from serve.api.batch.worklist import Worklist
from serve.cli.engine_flags import (
    add_engine_flags,
    add_model_names_flag,
    engine_config,
    lora_modules,
    model_names,
)
from serve.config import Config
from serve.errors import RequestError, StartupError
from serve.sampling_params import SamplingParams
from serve.service import Service

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        type=Path,
        required=True,
        metavar="IN",
        help="JSONL requests, or text with one prompt a line",
    )
    add("-o", "--output-file", type=Path, required=True, metavar="OUT", help="JSONL results")
    add("--chat", action="store_true", help="send each plain prompt as a user's message")
    add = parser.add_argument_group("for the lines that do not say").add_argument
    add("--max-tokens", type=int, metavar="N", help="default: 16 for a prompt, no limit for chat")
    add("--temperature", type=float, metavar="T", help="default: the model's")
    add("--seed", type=int, metavar="N", help="default: a random one for each request")
    add_model_names_flag(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """All that can be checked without the model is checked before it loads."""
    config, names = engine_config(arguments), model_names(arguments)
    adapters = lora_modules(arguments)
    source, target = arguments.input_file, arguments.output_file
    with suppress(OSError):  # reported when they are opened
        if source.samefile(target):
            raise StartupError(f"The output would overwrite the input, {source}. Choose another.")
    with closing(Worklist(read_entries(source, _defaults(arguments), arguments.chat))) as worklist:
        _check_model(worklist, [*names, *adapters])
        with closing(OutputFile(target, config.model)) as results:
            results.resume(worklist)
            if worklist.answered == worklist.total:
                logger.info("Nothing to do: %s has all %s results.", target, f"{worklist.total:,}")
            elif not _answer(config, names, adapters, worklist, results) + worklist.answered:
                raise RequestError(f"No request succeeded. {target} has the reason for each.")


def _defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "seed")}
    given = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # checks their ranges
    return given


def _check_model(worklist: Worklist, names: Sequence[str]) -> None:
    """A file that was written for another model would give nothing but error rows."""
    other = None
    for entry in worklist.unanswered():
        if not entry.problem:
            other = entry.body.get("model")
            if not other or other in names:
                return
    if other:
        raise StartupError(
            f"The input asks for the model {reprlib.repr(other)}, not {names[0]!r}. To answer it "
            "all the same, give that name with --served-model-name."
        )


def _answer(
    config: Config,
    names: Sequence[str],
    adapters: Mapping[str, str],
    worklist: Worklist,
    results: OutputFile,
) -> int:
    """Returns how many requests succeeded."""
    with closing(Service(config, streaming=False, adapters=adapters)) as service:
        from serve.api.batch.runner import run_batch
        from serve.api.jobs import ServedModel

        def record(entry: Entry, status: int, body: dict[str, Any]) -> None:
            results.append(entry, status, body)
            progress.count(entry, status, body)

        # A full batch running, and another waiting to take its places.
        at_once = 2 * config.max_num_seqs * config.data_parallel_size
        model = ServedModel(service.frontend, service.fingerprint, names, service.adapters)
        progress = ProgressBar(worklist.total, worklist.answered)
        try:
            asyncio.run(run_batch(service, model, worklist.unanswered(), record, at_once))
        except asyncio.CancelledError:
            sys.exit(128 + signal.SIGTERM)
        finally:
            progress.close()
            logger.info(progress.summary())
        return progress.succeeded
