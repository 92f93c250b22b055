"""A batch's progress bar and its summary."""

import sys
import time
from typing import Any

from tqdm import tqdm

from serve.api.batch.entries import Entry

_ERRORS_SHOWN = 5


class ProgressBar:
    """Counts results and tokens, and shows them with the first few errors on standard error."""

    def __init__(self, total: int, earlier: int) -> None:
        self.succeeded = self.failed = 0
        self._total, self._earlier = total, earlier
        self._prompt_tokens = self._output_tokens = 0
        self._start = time.monotonic()
        self._bar = tqdm(
            total=total,
            initial=earlier,
            unit="request",
            smoothing=0,  # results come in bursts
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=30,
            miniters=1,
        )

    def count(self, entry: Entry, status: int, body: dict[str, Any]) -> None:
        if status == 200:
            self.succeeded += 1
            self._prompt_tokens += body["usage"]["prompt_tokens"]
            self._output_tokens += body["usage"]["completion_tokens"]
        else:
            self.failed += 1
            if self.failed <= _ERRORS_SHOWN:
                message = "".join(c if c.isprintable() else " " for c in body["error"]["message"])
                self._bar.write(f"Line {entry.line}: {message[:300]}", sys.stderr)
        rate = self._output_tokens / (time.monotonic() - self._start)
        self._bar.set_postfix_str(f"{rate:,.0f} tokens/s, {self.failed:,} failed", refresh=False)
        self._bar.update()

    def summary(self) -> str:
        counts = f"{self.succeeded:,} succeeded, {self.failed:,} failed"
        if self._earlier:
            counts += f", {self._earlier:,} done earlier"
        if left := self._total - self._earlier - self.succeeded - self.failed:
            counts += f", {left:,} left for the next run"
        return (
            f"{counts}. {self._prompt_tokens:,} prompt and {self._output_tokens:,} output tokens "
            f"in {time.monotonic() - self._start:,.1f} s."
        )

    def close(self) -> None:
        self._bar.close()
