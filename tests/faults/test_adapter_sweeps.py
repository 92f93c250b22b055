"""The sweeps, for an adapter on its way from its folder into a step."""

import pytest

from serve import LLM
from tests.adapters import save_adapter
from tests.checkpoints import answer
from tests.faults import test_sweeps as sweeps


@pytest.mark.large
@pytest.mark.parametrize(
    ("layout", "kind"),
    [("inline", "open"), ("inline", "read"), ("inline", "allocate"), ("worker", "open")],
)
def test_an_adapter_that_fails_to_load_says_why_and_loads_the_next_time(
    injector, ranks, tiny, tmp_path_factory, layout, kind
):
    request = save_adapter(tiny, tmp_path_factory.mktemp("adapter"))

    def answers(llm):
        results = llm.generate(sweeps.PROMPTS, sweeps.PARAMS, use_tqdm=False, lora_request=request)
        return list(map(answer, results))

    with LLM(tiny, enable_lora=True) as undisturbed:
        right = answers(undisturbed)

    def scenario(run, model, options):
        with LLM(tiny, enable_lora=True, **options) as llm:
            with run.may_stop(*sweeps.ANY_ERROR), run.faulty():
                assert answers(llm) == right
            assert answers(llm) == right

    sweeps.test_it_goes_on_correctly_or_stops_with_the_true_cause(
        injector, ranks, tiny, tiny, tmp_path_factory.mktemp("runs"), scenario, layout, kind, "once"
    )
