"""The benchmarks of a conversation and of the server, on a toy target."""

from eval.conversation import __main__ as conversation
from eval.server import __main__ as server
from tests.benchmarks.test_decoding_scripts import prompts, table, target
from tests.support.thorough import THOROUGH

__all__ = ["prompts", "target"]
pytestmark = THOROUGH


def test_a_later_turn_is_timed_with_and_without_reuse(target, prompts, capsys):
    conversation.turns(prompts, target, count=2, reply_tokens=4, repeats=1)
    rows = table(capsys, 1)
    assert [(row["same text"], row["cached"] != "0") for row in rows] == [
        ("True", False),
        ("True", True),
    ]


def test_the_server_answers_rightly_beside_malformed_and_abandoned_requests(
    target, prompts, capsys
):
    server.soak([prompts], target, requests=20, clients=1, max_new_tokens=4)
    assert {(row["wrong"], row["still open"]) for row in table(capsys, 1)} == {("0", "0")}
