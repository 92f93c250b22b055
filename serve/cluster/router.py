"""Chooses a request's replica: the one that has its prefix, unless that one is much busier."""

from collections import OrderedDict
from collections.abc import Mapping

from serve.engine.requests import Request

_CHUNK = 32  # tokens
# A replica is much busier beyond this many times the least load, plus this many for each token hit.
_LOAD_RATIO, _HIT_WORTH = 1.5, 4


class Router:
    """Guesses what each replica holds from what it was sent, so that nobody has to be asked."""

    def __init__(self) -> None:
        self._sent: dict[int, OrderedDict[int, None]] = {}  # hashes of prefixes, oldest first
        self._most: dict[int, int] = {}

    def reset(self, replica: int, cache_tokens: int) -> None:
        self._sent[replica], self._most[replica] = OrderedDict(), cache_tokens // _CHUNK

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the outstanding tokens of each replica that can take it."""
        prefixes, least = _prefixes(request), min(loads.values())
        hits = {replica: self._count_hit(replica, prefixes) for replica in loads}
        fair = [r for r in loads if loads[r] <= _LOAD_RATIO * least + _HIT_WORTH * hits[r]]
        chosen = max(fair, key=lambda replica: (hits[replica], -loads[replica]))
        sent = self._sent[chosen]
        for prefix in reversed(prefixes):
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._most[chosen]:
            sent.popitem(last=False)
        return chosen

    def _count_hit(self, replica: int, prefixes: list[int]) -> int:
        sent = self._sent[replica]
        return _CHUNK * next((i for i, p in enumerate(prefixes) if p not in sent), len(prefixes))


def _prefixes(request: Request) -> list[int]:
    hashes, prompt = [hash(request.cache_salt)], request.prompt
    for end in range(_CHUNK, len(prompt) + 1, _CHUNK):
        hashes.append(hash((hashes[-1], *prompt[end - _CHUNK : end])))
    return hashes[1:]
