"""What a trainer can do to a running engine: pause it, change its weights, borrow its memory."""

import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from serve.checkpoints.weight_files import WeightFiles
from serve.config import Config
from serve.core.commands import CheckUpdate, EngineCommand, EngineState, FlushCache, SetState
from serve.errors import RequestError, StartupError
from serve.models.description import ModelDescription, find_new_weights

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Tags = Iterable[str] | None
_TAGS = ("kv_cache", "weights", "cuda_graph")  # graphs come and go with the KV cache


class Rollouts:
    """Turns a trainer's calls into engine commands, and keeps the state that they ask for.

    Every method blocks until the engine is done, and raises RequestError to refuse.
    """

    def __init__(
        self, config: Config, model: ModelDescription, control: Callable[[EngineCommand], None]
    ) -> None:
        self.state = EngineState(model)
        self._config, self._control = config, control
        self._lock = threading.Lock()
        self._updates = 0
        self._released: set[str] = set()
        self._patches: dict[str, frozenset[str]] = {}  # our files, and the tensors in each
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._file_names = (f"{number}.safetensors" for number in itertools.count())

    def pause(self, retract: bool) -> None:
        with self._lock:
            self._set_state(replace(self.state, paused=True), retract)

    def resume(self) -> None:
        with self._lock:
            self._set_state(replace(self.state, paused=False))

    def flush_cache(self) -> None:
        with self._lock:
            try:
                self._control(FlushCache())
            except StartupError as error:
                raise RequestError(f"The cache was not flushed. {error}") from None

    def release_memory(self, tags: Tags) -> None:
        with self._lock:
            self._set_released(self._released | _checked(tags))

    def occupy_memory(self, tags: Tags) -> None:
        with self._lock:
            before = self._released
            after = before - _checked(tags)
            if "weights" in before - after and not self.state.model.weights.unchanged:
                raise RequestError("The weights' files have changed. Update the weights first.")
            try:
                self._set_released(after)
            except StartupError as error:
                self._set_released(before | {"weights"})
                raise RequestError(f"The memory is still released. {error}") from None

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def update_from_disk(self, source: str, version: str | None, pause: bool = False) -> str:
        with self._lock:
            spec = self.state.model.spec
            find = partial(find_new_weights, self._config, spec, source)
            return self._update(find, version, pause)

    def update_from_tensors(self, tensors: NamedTensors, version: str | None) -> str:
        """They go to a file, from which each rank takes its slice, now and after a restart."""
        with self._lock:
            return self._update(partial(self._patched, dict(tensors)), version, pause=False)

    def _update(self, find: Callable[[], WeightFiles], version: str | None, pause: bool) -> str:
        version = str(self._updates + 1 if version is None else version)
        try:
            model = replace(self.state.model, weights=find(), weight_version=version)
            self._control(CheckUpdate(model))
        except StartupError as error:
            raise RequestError(f"The weights were not changed. {error}") from None
        else:
            self._set_state(replace(self.state, model=model, paused=self.state.paused or pause))
            self._updates += 1
        finally:
            for unused in self._patches.keys() - set(self.state.model.weights.patches):
                Path(unused).unlink(missing_ok=True)
                del self._patches[unused]
        return version

    def _patched(self, tensors: dict[str, Any]) -> WeightFiles:
        import torch
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        current = self.state.model.weights
        if not tensors or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
            raise StartupError("Give one or more tensors, by their names in the checkpoint.")
        if not current.unchanged:
            raise StartupError("The files of the present weights have changed since they loaded.")
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="lockstep-weights-")
        file = str(Path(self._folder.name, next(self._file_names)))
        self._patches[file] = frozenset(tensors)
        layout = torch.contiguous_format
        copies = {
            n: t.detach().to("cpu", copy=True, memory_format=layout) for n, t in tensors.items()
        }
        try:
            save_file(copies, file)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"The tensors could not be written to {file}: {error}") from None
        # A patch is dropped once later ones have replaced all of it.
        kept, covered = [file], set(tensors)
        for earlier in reversed(current.patches):
            if not self._patches[earlier] <= covered:
                kept.insert(0, earlier)
                covered |= self._patches[earlier]
        return WeightFiles.of(current.files, kept)

    def _set_released(self, tags: set[str]) -> None:
        """A KV cache is no use without weights, so it goes with them."""
        self._released = tags
        self._set_state(
            replace(self.state, holds_cache=not tags, holds_weights="weights" not in tags)
        )

    def _set_state(self, state: EngineState, retract: bool = False) -> None:
        self.state = state
        self._control(SetState(state, retract))


def _checked(tags: Tags) -> set[str]:
    listed = [tags] if isinstance(tags, str) else list(tags or _TAGS)
    if unknown := [tag for tag in listed if tag not in _TAGS]:
        raise RequestError(f"The tags are {', '.join(_TAGS)}, not {unknown[0]!r}.", "tags")
    return set(listed) - {"cuda_graph"}
