"""What `/metrics` reports to Prometheus."""

import prometheus_client as prometheus

from specjax.serving.reply import Reply

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=own)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"specjax_{name}", meaning, labels, registry=own)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            return prometheus.Histogram(f"specjax_{name}", meaning, registry=own, buckets=buckets)

        self.responses = counter("responses", "Responses of the API, by status.", "status")
        self.ended = counter("requests", "Choices that have ended, by reason.", "reason")
        self._prompt = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self._cached = counter("cached_tokens", "Those of them that were not prefilled again.")
        self._generated = counter("generated_tokens", "Tokens of the replies.")
        self._rounds = counter("rounds", "Passes of the target after prefill, for each reply.")
        self._accepted = counter("accepted_tokens", "Drafts that the target accepted.")
        self._per_round = histogram(
            "tokens_per_round", "Of each round.", (1, 2, 3, 4, 6, 8, 12, 16)
        )
        self.first_token = histogram("first_token_seconds", "From joining the queue.", _SECONDS)
        self._whole = histogram("request_seconds", "From joining the queue to the end.", _SECONDS)
        self.open = prometheus.Gauge("specjax_open_requests", "Running or waiting.", registry=own)
        self.prefix_bytes = prometheus.Gauge("specjax_prefix_cache_bytes", "In use.", registry=own)

    def count(self, reply: Reply, seconds: float) -> None:
        self.ended.labels(reply.finish_reason).inc()
        self._whole.observe(seconds)
        self._prompt.inc(reply.prompt_length)
        self._cached.inc(reply.cached_tokens)
        self._generated.inc(len(reply.tokens))
        self._rounds.inc(len(reply.rounds))
        self._accepted.inc(sum(reply.rounds) - len(reply.rounds))
        for tokens in reply.rounds:
            self._per_round.observe(tokens)
