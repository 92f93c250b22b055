"""A flag for each field of `Config`."""

import argparse
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from serve.config import Config, value_type


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub id, or a folder")
    group = parser.add_argument_group("engine options")
    for option in fields(Config)[1:]:
        kind, text = value_type(option.type), option.metadata["help"]
        how: dict[str, Any]
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            how = {"choices": get_args(kind)}
        else:
            how = {"type": kind, "metavar": "NAME" if kind is str else "N"}
        if option.default is not None:
            text += f" (default: {option.default})"
        flag = "--" + option.name.replace("_", "-")
        group.add_argument(flag, default=option.default, help=text, **how)


def engine_config(arguments: argparse.Namespace) -> Config:
    return Config(**{option.name: getattr(arguments, option.name) for option in fields(Config)})
