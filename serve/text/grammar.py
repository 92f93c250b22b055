"""Turns a request's grammar into a constraint on its tokens."""

from serve.engine.requests import Constraint, Request
from serve.models.description import ModelDescription


class Grammars:
    def __init__(self, model: ModelDescription) -> None:
        self._model = model

    def constraint(self, request: Request) -> Constraint:
        """For a request that has a grammar. It may be slow, so keep it off the step loop."""
        raise NotImplementedError
