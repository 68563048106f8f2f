"""Fit the lookup drafter's two constants, ODDS and GROWTH, to a target's own greedy answers.

Give it training prompts, never those of a benchmark.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tyro

import specjax
from specjax.cli.flags import DEFAULT_TARGET
from specjax.data import read_prompts
from specjax.drafters.lookup import LONGEST_MATCH, MAX_MATCHES


def matches(text: Sequence[int], last: int) -> Iterator[tuple[int, int]]:
    """The length and the end of each earlier copy of the text that ends at `last`."""
    for end in range(last):
        agree = (
            text[end - back] == text[last - back] for back in range(min(end + 1, LONGEST_MATCH))
        )
        if length := sum(itertools.takewhile(bool, agree)):
            yield length, end


def main(prompts: tuple[str, ...], target: str = DEFAULT_TARGET, limit: int = 7) -> None:
    """Uses the first `limit` prompts of each file."""
    engine, votes = specjax.load(target), []
    for name in prompts:
        for row in itertools.islice(read_prompts(name), limit):
            prompt = engine.encode(row.prompt)
            text = prompt + engine.generate(prompt, max_new_tokens=128, temperature=0).tokens
            for last in range(len(prompt), len(text) - 1):
                best = sorted(matches(text, last), reverse=True)[:MAX_MATCHES]
                cast = [(length, text[end + 1] == text[last + 1]) for length, end in best]
                votes.append(cast + [(0, False)] * (MAX_MATCHES - len(cast)))
    lengths, right = np.moveaxis(np.array(votes, float), -1, 0)

    def log_likelihood(constants: tuple[float, float]) -> float:
        odds = constants[0] * lengths ** constants[1]
        for_the_token = np.where(right.any(axis=1), (odds * right).sum(axis=1), 1)
        return np.log(for_the_token / (1 + odds.sum(axis=1))).sum()

    grid = itertools.product(np.arange(0.02, 0.6, 0.01), np.arange(0.5, 3, 0.1))
    odds, growth = max(grid, key=log_likelihood)
    print(f"ODDS, GROWTH = {odds:.2f}, {growth:.1f}  # from {len(votes)} tokens")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
