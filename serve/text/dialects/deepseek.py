"""DeepSeek: a name and JSON between tokens. V3 and R1 fence the JSON, and V3.1 does not."""

# ruff: noqa: RUF001

from dataclasses import replace

from serve.text.dialects.base import CallDialect

V3_1 = CallDialect(
    names=("deepseek_v31",),
    signs=("<｜tool▁calls▁begin｜>",),
    markers=("<｜tool▁calls▁begin｜>",),
    head="<｜tool▁call▁begin｜>",
    neck="<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
    end="<｜tool▁calls▁end｜>",
)
V3 = replace(
    V3_1,
    names=("deepseek_v3",),
    signs=("<｜tool▁calls▁begin｜>", "```json"),
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    neck="\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
