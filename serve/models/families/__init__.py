"""The families that Lockstep runs. Each is a file here, named for its `model_type`."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from serve.checkpoints.hub import read_json
from serve.checkpoints.schemes import read_scheme
from serve.errors import StartupError
from serve.models.config_reader import Family, transformers_config
from serve.models.spec import ModelSpec

FAMILIES: Mapping[str, Family] = {
    file.name: import_module(f"{__name__}.{file.name}").FAMILY for file in iter_modules(__path__)
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    stated = read_json(path)
    scheme = read_scheme(folder, stated)  # first, since it refuses without importing transformers
    return replace(spec_of(stated, str(path)), quantization=scheme)


def spec_of(stated: dict[str, Any], origin: str) -> ModelSpec:
    """The spec for a config's contents. `origin` names the config in errors."""
    family = _find_family(stated)
    try:
        return family.read(transformers_config(stated))
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many kinds
        raise StartupError(f"{origin} is not valid: {' '.join(str(error).split())}") from None


def _find_family(stated: Mapping[str, Any]) -> Family:
    """By `model_type`. Trainers rename the architecture, which need only say that it generates."""
    family = FAMILIES.get(str(stated.get("model_type")))
    named = (stated.get("architectures") or [None])[0]
    plain = str(named).replace("_", "")  # transformers and Moonshot spell Kimi K2.5 differently
    known = family and family.architecture.replace("_", "") in plain
    if family and (known or not named or "ForCausalLM" in plain):
        return family
    raise StartupError(
        f"The architecture {named or 'of this model'} (model_type {stated.get('model_type')!r}) "
        f"is not supported. docs/models.md lists the types that are: {', '.join(FAMILIES)}."
    )
