import json

import pytest

from serve.cli import main


@pytest.fixture
def bench(tmp_path):
    """Runs `lockstep bench` with flags, and returns the JSON that it saves."""

    def run(*arguments, flags=""):
        path = tmp_path / "result.json"
        main(["bench", *map(str, arguments), *flags.split(), "--output-json", str(path)])
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    return run
