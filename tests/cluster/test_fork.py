"""A child that is forked from an engine's process gets a clear error, and harms nothing."""

import os
import subprocess
import sys

SCRIPT = """
import os, signal, sys, psutil, pytest, torch
from serve import LLM, EngineError, SamplingParams

def generate(llm):
    params = SamplingParams(seed=1, max_tokens=5)
    return llm.generate({"prompt_token_ids": [5] * 40}, params, use_tqdm=False)[0].outputs

signal.alarm(300)
engines = [LLM(sys.argv[1]), LLM(sys.argv[1], distributed_executor_backend="mp")]
patch = {"model.norm.weight": torch.ones(72)}
for llm in engines:
    llm.update_weights_from_tensor(patch)
expected, workers = list(map(generate, engines)), psutil.Process().children()

for uses_them in False, True:
    if not (child := os.fork()):
        signal.alarm(100)
        assert not psutil.Process().net_connections("unix")  # they would keep the worker alive
        for llm in engines if uses_them else ():
            with pytest.raises(EngineError, match="before a fork"):
                generate(llm)
            with pytest.raises(EngineError, match="before a fork"):
                llm.update_weights_from_tensor(patch)
            llm.close()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

for llm in engines:
    llm.release_memory_occupation()
    llm.resume_memory_occupation()  # which reads the patch again
assert list(map(generate, engines)) == expected
assert psutil.Process().children() == workers
"""


def test_a_forked_child_is_refused_and_its_parent_is_untouched(tiny):
    threaded = os.environ | {"OMP_NUM_THREADS": "2"}  # a child lacks the kernels' threads
    command = [sys.executable, "-c", SCRIPT, tiny]
    done = subprocess.run(
        command, env=threaded, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
