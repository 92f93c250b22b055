"""The flags of the commands that load a model: its names, and one for each field of `Config`."""

import argparse
import json
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from serve.cli.flag_types import checked
from serve.config import Config, value_type
from serve.errors import StartupError

_JSON_OBJECT = checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")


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
        elif get_origin(kind) is dict:
            how = {"type": _JSON_OBJECT, "metavar": "JSON"}
        else:
            how = {"type": kind, "metavar": "NAME" if kind is str else "N"}
        if option.default is not None:
            text += f" (default: {option.default})"
        flag = "--" + option.name.replace("_", "-")
        group.add_argument(flag, default=option.default, help=text.replace("%", "%%"), **how)


def engine_config(arguments: argparse.Namespace) -> Config:
    return Config(**{option.name: getattr(arguments, option.name) for option in fields(Config)})


def add_model_names_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="what requests may call the model; replies use the first (default: MODEL)",
    )
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        type=_lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters that requests may name as their model; needs --enable-lora",
    )


def model_names(arguments: argparse.Namespace) -> list[str]:
    return arguments.served_model_name or [arguments.model]


def lora_modules(arguments: argparse.Namespace) -> dict[str, str]:
    """Each adapter's folder or hub id, by its name."""
    names = model_names(arguments)
    for name, _ in arguments.lora_modules:
        if name in names:
            raise StartupError(
                f"--lora-modules has {name!r}, a name that is taken. Choose another."
            )
        names = [*names, name]
    return dict(arguments.lora_modules)


def _lora_module(text: str) -> tuple[str, str]:
    """vLLM takes a JSON object too."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        stated = _JSON_OBJECT(text)
        name, path = (str(stated.get(key) or "") for key in ("name", "path"))
    if not name or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not like name=path")
    return name, path
