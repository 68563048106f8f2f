"""How the benchmarks report a check against a reference."""


def verdict(name: str, error: float, limit: float) -> bool:
    passed = error <= limit
    print(f"{'ok' if passed else 'MISMATCH':8} {error:8.2g} (limit {limit:g})  {name}", flush=True)
    return passed
