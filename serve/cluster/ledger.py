"""Every open request and its output so far, so that any replica can carry on from any other.

A request that was on a replica at two deaths in a row, with no token between, is a suspect.
Suspects take turns at making one token alone. One that kills a replica even then has failed.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from serve.cluster.router import Router
from serve.engine.requests import Capacity, Request, Update

_SUSPECT_STRIKES = 2
_EXPECTED_OUTPUT = 256  # tokens; max_tokens is often the whole context


@dataclass(slots=True)
class _Ticket:
    request: Request
    output: list[int] = field(default_factory=list)
    num_cached_tokens: int | None = None
    strikes: int = 0
    on_trial: bool = False

    @property
    def outstanding(self) -> int:
        prompt = 0 if self.output else len(self.request.prompt)
        return prompt + min(self.request.max_tokens - len(self.output), _EXPECTED_OUTPUT)

    def remainder(self) -> Request:
        request, output = self.request, self.output.copy()
        if self.on_trial:
            request = replace(request, max_tokens=min(request.max_tokens, len(output) + 1))
        return replace(request, output=output, score_prompt=False) if output else request


class Ledger:
    def __init__(self) -> None:
        self._router = Router()
        self._backlog: dict[int, _Ticket] = {}
        self._suspects: dict[int, _Ticket] = {}
        self._assigned: dict[int, dict[int, _Ticket]] = {}  # for each replica that is up
        self._most_running = 0

    @property
    def num_unassigned(self) -> int:
        return len(self._backlog) + len(self._suspects)

    def add(self, requests: list[Request]) -> None:
        self._backlog |= {request.id: _Ticket(request) for request in requests}

    def abort(self, ids: list[int]) -> dict[int, list[int]]:
        """Return the ids that each replica must be told of."""
        for id_ in ids:
            self._backlog.pop(id_, None)
            self._suspects.pop(id_, None)
        return {
            replica: theirs
            for replica, tickets in self._assigned.items()
            if (theirs := [id_ for id_ in ids if tickets.pop(id_, None)])
        }

    def assign(self) -> dict[int, list[Request]]:
        """Hand out all that can be, and return what to send to each replica."""
        sends: dict[int, list[Request]] = defaultdict(list)

        def give(replica: int, ticket: _Ticket) -> None:
            self._assigned[replica][ticket.request.id] = ticket
            sends[replica].append(ticket.remainder())

        for replica, tickets in self._assigned.items():
            if self._suspects and not tickets:
                suspect = self._suspects.pop(next(iter(self._suspects)))
                suspect.on_trial = True
                give(replica, suspect)
        if self._backlog and (loads := self._loads()):
            for ticket in self._backlog.values():
                replica = (
                    self._router.choose(ticket.request, loads) if len(loads) > 1 else min(loads)
                )
                loads[replica] += ticket.outstanding
                give(replica, ticket)
            self._backlog = {}
        return sends

    def record(self, replica: int, updates: list[Update]) -> list[Update]:
        """Return the updates as the requests' owners should see them."""
        tickets, seen = self._assigned[replica], []
        for update in updates:
            if not (ticket := tickets.get(update.id)):
                continue
            ticket.output += update.token_ids
            ticket.strikes = 0
            if ticket.num_cached_tokens is None:
                ticket.num_cached_tokens = update.num_cached_tokens
            elif update.num_cached_tokens != ticket.num_cached_tokens:
                update = update._replace(num_cached_tokens=ticket.num_cached_tokens)
            if update.finish_reason:
                del tickets[update.id]
            if update.finish_reason == "length" and len(ticket.output) < ticket.request.max_tokens:
                update = update._replace(finish_reason=None)  # it was only its trial that ended
                ticket.on_trial, self._backlog[update.id] = False, ticket
            seen.append(update)
        return seen

    def replica_up(self, replica: int, capacity: Capacity) -> None:
        self._assigned[replica] = {}
        self._most_running = capacity.max_num_seqs
        self._router.reset(replica, capacity.tokens)

    def replica_down(self, replica: int, cause: str) -> list[Update]:
        """Take back its requests, and return the failure of one that is to blame."""
        tickets = list(self._assigned.pop(replica, {}).values())
        if tickets and tickets[0].on_trial:
            for suspect in self._suspects.values():
                suspect.strikes = 0
            self._backlog, self._suspects = self._suspects | self._backlog, {}
            error = f"This request keeps bringing down its workers: {cause}."
            return [Update(tickets[0].request.id, [], "error", 0, error=error)]
        tickets.sort(key=lambda ticket: ticket.request.priority)
        for ticket in tickets[: self._most_running]:  # the rest had not started
            ticket.strikes += 1
        returned = {t.request.id: t for t in tickets if t.strikes < _SUSPECT_STRIKES}
        self._suspects |= {t.request.id: t for t in tickets if t.request.id not in returned}
        self._backlog = returned | self._backlog
        return []

    def _loads(self) -> dict[int, int]:
        free = {
            replica: tickets.values()
            for replica, tickets in self._assigned.items()
            if not (tickets and next(iter(tickets.values())).on_trial)
        }
        if len(free) == 1:
            return dict.fromkeys(free, 0)
        return {replica: sum(t.outstanding for t in tickets) for replica, tickets in free.items()}
