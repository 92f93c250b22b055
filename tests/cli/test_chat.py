"""`lockstep chat`, with the official client as its oracle."""

import socket
import subprocess
import unicodedata

from tests.server import COMMAND, environment


def chat(url, *flags, typed="", **variables):
    command = [*COMMAND, "chat", "--url", url, "--temperature", "0", "--max-tokens", "60", *flags]
    options = {"capture_output": True, "encoding": "utf-8", "env": environment(**variables)}
    return subprocess.run(command, input=typed, **options)


def reply(server, *messages):
    turns = [{"role": role, "content": content} for role, content in messages]
    request = {"model": "tiny", "messages": turns, "temperature": 0, "max_tokens": 60}
    return server.client.chat.completions.create(**request).choices[0].message.content


def shown(text):
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc") + "\n"


def test_a_conversation_keeps_its_history_until_cleared_and_prints_no_control_codes(server):
    opening = [("system", "Be brief."), ("user", "Hello")]
    first = reply(server, *opening)
    second = reply(server, *opening, ("assistant", first), ("user", "Again"))
    assert shown(first + second) != f"{first}{second}\n"

    typed = "Hello\n\nAgain\n/clear\nHello\n"
    done = chat(
        server.url, "--system-prompt", "Be brief.", typed=typed, LOCKSTEP_API_KEY=server.key
    )
    assert (done.returncode, done.stdout) == (0, shown(first) + shown(second) + shown(first))


def test_quick_prints_one_reply(server):
    done = chat(f"{server.url}/v1/", "--api-key", server.key, "-q", "Hi")
    assert done.stdout == shown(reply(server, ("user", "Hi")))


def test_each_failure_is_one_line(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        failures = {
            "No answer from": chat(f"127.0.0.1:{unused.getsockname()[1]}"),
            "--api-key": chat(server.url),
            "'other'": chat(
                server.url, "--api-key", server.key, "--model-name", "other", "-q", "Hi"
            ),
        }
    for said, done in failures.items():
        [line] = done.stderr.splitlines()
        assert done.returncode == 1
        assert said in line
