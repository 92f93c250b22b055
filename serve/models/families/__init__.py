"""The families that Lockstep runs. Each is a file here, named for its `model_type`."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from serve.checkpoints.hub import read_json
from serve.errors import StartupError
from serve.models.config_reader import Family, transformers_config
from serve.models.spec import ModelSpec

FAMILIES: Mapping[str, Family] = {
    file.name: import_module(f"{__name__}.{file.name}").FAMILY for file in iter_modules(__path__)
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    stated = read_json(path)
    family = _find_family(stated)
    _refuse_quantized(stated)
    try:
        return family.read(transformers_config(stated))
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many kinds
        raise StartupError(f"{path} is not valid: {' '.join(str(error).split())}") from None


def _find_family(stated: Mapping[str, Any]) -> Family:
    family = FAMILIES.get(str(stated.get("model_type")))
    named = (stated.get("architectures") or [None])[0]
    if family is None or named not in (None, family.architecture):
        supported = ", ".join(known.architecture for known in FAMILIES.values())
        raise StartupError(
            f"The architecture {named or 'of this model'} (model_type "
            f"{stated.get('model_type')!r}) is not supported. These are: {supported}."
        )
    return family


def _refuse_quantized(stated: Mapping[str, Any]) -> None:
    if scheme := stated.get("quantization_config") or stated.get("quantization"):
        method = scheme.get("quant_method", "an unnamed method") if type(scheme) is dict else scheme
        raise StartupError(
            f"This checkpoint is quantized with {method}, which is not supported. "
            "Use the model's bfloat16, float16 or float32 checkpoint."
        )
