"""The sweeps of start-up, updates and restarts, for a model in a GGUF file."""

import pytest

from tests.checkpoints import shaken_copy
from tests.faults import test_sweeps as sweeps
from tests.models.gguf_writer import convert, write_gguf


@pytest.mark.large
@pytest.mark.parametrize(
    ("scenario", "layout"),
    [(sweeps.start_up, "inline"), (sweeps.update, "inline"), (sweeps.restart, "worker")],
)
def test_a_file_that_fails_to_open_is_not_called_damaged(
    injector, ranks, tiny, tmp_path_factory, scenario, layout
):
    old, new, shaken, runs = (tmp_path_factory.mktemp("gguf") for _ in range(4))
    write_gguf(old / "m.gguf", "llama", *convert(tiny))
    write_gguf(new / "m.gguf", "llama", *convert(shaken_copy(tiny, shaken)))
    sweeps.test_it_goes_on_correctly_or_stops_with_the_true_cause(
        injector, ranks, old, new, runs, scenario, layout, "open", "once"
    )
