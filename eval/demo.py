"""Answer a question speculatively, and show plain decoding's speed beside it."""

import tyro

import specjax
from specjax.cli.flags import DEFAULT_TARGET
from specjax.cli.progress import progress_on_stderr
from specjax.cli.terminal import write
from specjax.evaluation.figures import figures
from specjax.evaluation.outcomes import Outcome
from specjax.evaluation.speed import in_turn

QUESTION = "Write a Python function that checks whether a number is prime."


def main(
    question: str = QUESTION,
    target: str = DEFAULT_TARGET,
    drafter: str = "auto",
    max_new_tokens: int = 96,
) -> None:
    with progress_on_stderr():
        engine = specjax.load(target, drafter)
        plain = engine.with_drafter(None)
        for each in (engine, plain):
            each.generate(question, max_new_tokens=2, eos_token_id=[])  # Compile before the show.
    options = {"max_new_tokens": max_new_tokens, "temperature": 0}
    write(f"\n{question}\n\n{'-' * 80}\n")
    for piece in engine.stream(question, **options):
        write(piece)
    write(f"\n{'-' * 80}\n")

    pairs = [
        in_turn((engine, plain), turn, lambda arm: arm.generate(question, **options))
        for turn in range(2)
    ]
    found = figures([[Outcome.of(*pair)] for pair in pairs])
    if found["speedup"] is None:
        raise SystemExit("The answer was one token long, so there was no round to time.")
    write(
        f"speculative {found['tokens_per_second']:6.1f} tokens/s, "
        f"{found['tokens_per_round']:.2f} tokens a round\n"
        f"plain       {found['plain_tokens_per_second']:6.1f} tokens/s\n"
        f"{found['speedup']:.2f} times as fast, and the text is "
        f"{'the same' if found['same_as_plain'] == found['prompts'] else 'different'}.\n"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
