"""The step loop: keep the executor supplied, and hand its results back to the scheduler."""

from collections import deque
from collections.abc import Callable

from serve.engine.requests import Constraint, Request, Update
from serve.engine.scheduler import Plan, Scheduler
from serve.engine.steps import Executor, StepResult


class Engine:
    def __init__(self, executor: Executor, prefix_caching: bool) -> None:
        self.executor = executor
        self._prefix_caching = prefix_caching
        self.reset()

    def reset(self) -> None:
        """Forget all requests and cached blocks. After a broken-off step, neither is sound."""
        self.scheduler = Scheduler(self.executor.capacity, self._prefix_caching)
        self._in_flight: deque[tuple[Plan, Callable[[], StepResult]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.scheduler.add(request, constraint)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[Update]:
        """Fill the queue of steps in flight, then wait for the oldest."""
        while len(self._in_flight) < self.executor.depth and (plan := self.scheduler.schedule()):
            self._in_flight.append((plan, self.executor.submit(plan.step)))
        if not self._in_flight:
            return []
        plan, wait = self._in_flight.popleft()
        return self.scheduler.complete(plan, wait())
