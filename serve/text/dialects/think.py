"""A thought between two tags, as DeepSeek-R1 and Qwen3 write it: `<think>...</think>`."""

from collections.abc import Mapping
from dataclasses import dataclass

from serve.text.dialects.base import ANY_TEXT, ThoughtDialect, literal
from serve.text.dialects.scanner import Pausing, Scanner
from serve.text.grammar_compiler import Grammar


@dataclass(frozen=True, kw_only=True)
class TaggedThoughts(ThoughtDialect):
    """A thought is `begin`, any text and `end`. White space beside the tags is dropped."""

    begin: str
    end: str

    @property
    def tags(self) -> tuple[str, ...]:
        return self.begin, self.end

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.begin)

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)

    def parse(self, scanner: Scanner, opened: bool) -> Pausing[None]:
        if opened or (yield from scanner.accept(self.begin)):
            yield from scanner.skip_space()
            if (yield from scanner.copy_until([self.end], scanner.add_thought)):
                yield from scanner.accept(self.end)
                yield from scanner.skip_space()

    def grammar(self, rest: Grammar, opened: bool, tokens: Mapping[str, int]) -> Grammar:
        name = "thought" if self.end in tokens else "thought[lazy]"
        rule = f"{name}: {ANY_TEXT} {literal(self.end, tokens)}"
        thought = r"thought /\n{0,2}/"
        if not opened:
            thought = f"({literal(self.begin, tokens)} {thought})?"
        return Grammar(f"{thought} ({rest.start})", (*rest.rules, rule), rest.parts)


THOUGHTS = TaggedThoughts(signs=("<think>", "</think>"), begin="<think>", end="</think>")
