"""The `lockstep` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence

from serve.cli import batch, bench, chat, serve
from serve.errors import EngineError, RequestError, StartupError

_COMMANDS = (serve, batch, chat, bench)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lockstep", description="An LLM inference server.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.getLogger("serve").addHandler(handler)
    logging.getLogger("serve").setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except (StartupError, RequestError, EngineError) as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
