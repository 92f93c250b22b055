"""One run of a replica, as its supervisor sees it: from the launch until a rank is lost."""

import queue
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from serve.cluster.hosts import Hosts, Seat
from serve.cluster.messages import Beat, Done, Lost, Meet, Progress, Ready, Start

News = Ready | Progress | Done | Lost
_STARTING_PATIENCE = 120  # seconds; an import or a compiler may hold the interpreter lock


class Replica:
    """No method blocks but `join`. The last news is `Lost`, once every process is gone."""

    def __init__(
        self, index: int, hosts: Hosts, timeout: float, report: Callable[["Replica", News], None]
    ) -> None:
        self.index = index
        self.ready = False
        self._hosts, self._timeout, self._report = hosts, timeout, report
        self._seats: list[Seat] = []
        self._end: tuple[int, str] | None = None  # the rank that was lost first, and why if known
        self._reporting = threading.RLock()
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="lockstep-replica", daemon=True)
        self._thread.start()

    def start(self, start: Start) -> None:
        self._chores.put(partial(self._start, start))

    def send(self, message: object) -> None:
        self._chores.put(lambda: self._seats[0].channel.send(message))

    def stop(self, rank: int = 0, cause: str = "") -> None:
        with self._reporting:
            self.ready, self._end = False, self._end or (rank, cause)
        self._chores.put(None)
        for seat in self._seats:
            seat.channel.interrupt()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        """Sending can block on a stopped process, which must hold up nobody else."""
        try:
            self._seats = self._hosts.launch(self.index)
            while (chore := self._chores.get()) and not self._end:
                with suppress(EOFError):  # the rank's listener notices too
                    chore()
        except Exception as error:  # whatever it is, the supervisor must hear
            self.stop(cause=str(error) or repr(error))
        codes = self._hosts.stop(self.index)
        for seat in self._seats:
            seat.channel.close()
        rank, cause = self._end or (0, "")
        self._report(self, Lost(cause or _describe_exit(rank, codes[rank])))

    def _start(self, start: Start) -> None:
        for rank in range(len(self._seats)):
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()
        for rank, seat in enumerate(self._seats):
            seat.channel.send(replace(start, rank=rank, place=seat.place))

    def _listen(self, rank: int) -> None:
        channel, cause = self._seats[rank].channel, ""
        try:
            while not cause:
                timeout = self._timeout if self.ready else max(self._timeout, _STARTING_PATIENCE)
                news = channel.receive(Progress, Beat, Meet, Ready, Done, Lost, timeout=timeout)
                if isinstance(news, Lost):
                    cause = news.cause
                elif isinstance(news, Meet):
                    for seat in self._seats[1:]:
                        self._chores.put(partial(seat.channel.send, news))
                elif not isinstance(news, Beat):
                    self._pass_on(news)
        except TimeoutError:
            cause = f"worker {rank} was silent for {timeout:g} seconds"
        except EOFError:
            pass
        finally:
            self.stop(rank, cause)

    def _pass_on(self, news: News) -> None:
        with self._reporting:
            if not self._end:
                self.ready = self.ready or isinstance(news, Ready)
                self._report(self, news)


def _describe_exit(rank: int, code: int | None) -> str:
    if code is None:
        return f"the machine of worker {rank} was lost"
    if code == -signal.SIGKILL:
        return f"worker {rank} was killed, perhaps for lack of memory"
    return f"worker {rank} ended with code {code}"
