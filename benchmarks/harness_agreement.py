"""Whether lm-evaluation-harness scores a model the same through the server as through transformers.

pip install "lm-eval[api,hf]"
python benchmarks/harness_agreement.py [MODEL]
"""

import re
import subprocess
import sys

import datasets
import lm_eval
import pyarrow

TOLERANCE = 1e-2
QUESTIONS = [  # the right answer comes first
    ("The capital of France is", ["Paris", "Lyon", "Madrid"]),
    ("Water is made of hydrogen and", ["oxygen", "iron", "nitrogen gas"]),
    ("Seven times eight is", ["56", "54", "64"]),
    ("The largest planet that orbits the Sun is", ["Jupiter", "Earth", "Mercury"]),
    ("In Chinese, the word for water is written", ["水", "火", "山"]),
    ("A baby cat is called a", ["kitten", "puppy", "calf"]),
    ("The square root of 169 is", ["13", "12", "16"]),
    ("In Python, the length of a list xs is", ["len(xs)", "xs.length", "size(xs)"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Melbourne"]),
    ("Ice floats on water because it is", ["less dense", "colder", "much heavier than water"]),
    ("The day after Friday is", ["Saturday", "Thursday", "Monday"]),
    ("A spider has", ["eight legs", "six legs", "four legs"]),
]
ROWS = [{"question": question, "answers": answers} for question, answers in QUESTIONS]
# Left to compute a fingerprint, datasets pickles the table, which some versions of pyarrow refuse.
DATASET = datasets.Dataset(pyarrow.Table.from_pylist(ROWS), fingerprint="questions")
TASK = {
    "task": "general_knowledge",
    "custom_dataset": lambda **_: {"test": DATASET},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "answers",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def evaluate(back_end: str, **arguments: object) -> tuple[float, list[float]]:
    """The accuracy, and the log-likelihood of every answer."""
    report = lm_eval.simple_evaluate(
        back_end, arguments, tasks=[dict(TASK)], batch_size=4, device="cpu", bootstrap_iters=0
    )
    samples = report["samples"][TASK["task"]]
    scores = [score for sample in samples for score, _ in sample["filtered_resps"]]
    return report["results"][TASK["task"]]["acc,none"], scores


def evaluate_served(model: str) -> tuple[float, list[float]]:
    command = [sys.executable, "-m", "serve", "serve", model, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            for line in server.stdout:
                print(line, end="", file=sys.stderr)
                if address := re.search(r"at (http://\S+/v1)", line):
                    url = f"{address[1]}/completions"
                    return evaluate("local-completions", model=model, base_url=url)
            sys.exit("The server did not start.")
        finally:
            server.terminate()


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
accuracy, scores = evaluate_served(model)
expected_accuracy, expected = evaluate("hf", pretrained=model, dtype="float32")
gap = max(abs(ours - theirs) for ours, theirs in zip(scores, expected, strict=True))
print(f"accuracy: {accuracy:.4f} served, {expected_accuracy:.4f} with transformers")
print(f"largest gap in {len(scores)} log-likelihoods: {gap:.5f}")
sys.exit(accuracy != expected_accuracy or gap > TOLERANCE)
