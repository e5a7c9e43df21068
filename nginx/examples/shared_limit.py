#!/usr/bin/python3
"""Spends from a limit that nginx also enforces. docs/scripts.md describes the interface.

    shared_limit.py redis://127.0.0.1:6379 build/redis/token_bucket.lua \\
        rl:1:api:token_bucket "count=100 period=60000" alice

It prints the decision, and exits with 0 if the request is allowed and 1 if it is refused.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from typing import NamedTuple

import redis


class Decision(NamedTuple):
    allowed: bool
    remaining: int
    reset_ms: int
    # How long to queue if allowed, or to wait before trying again if refused.
    wait_ms: int


class SharedLimit:
    def __init__(self, client: redis.Redis, script: Path, zone: str, limit: str) -> None:
        """`zone` is the start of the zone's keys in Redis: PREFIX:1:ZONE:LABEL."""
        self._script = client.register_script(script.read_bytes())
        self._zone = zone
        self._limit = limit

    def take(self, key: bytes, cost: int = 1) -> Decision:
        name = f"{self._zone}:{hashlib.sha256(key).hexdigest()[:32]}"
        reply = self._script(keys=[name], args=[self._limit, f"take {cost}"])
        _time, outcome, remaining, reset_ms, wait_ms = reply
        if outcome == -1:
            raise ValueError(f"a cost of {cost} can never fit in {self._limit}")
        if outcome == -2:
            raise ValueError(f"Redis's time is outside the windows of {self._limit}")
        return Decision(outcome == 1, remaining, reset_ms, wait_ms)


def main() -> int:
    parser = argparse.ArgumentParser(description="Spend from a limit that nginx also enforces.")
    for name in ("url", "script", "zone", "limit", "key"):
        parser.add_argument(name)
    parser.add_argument("--cost", type=int, default=1)
    given = parser.parse_args()
    try:
        limit = SharedLimit(redis.from_url(given.url), Path(given.script), given.zone, given.limit)
        decision = limit.take(given.key.encode(), given.cost)
    except (OSError, ValueError, redis.RedisError) as error:
        parser.error(str(error))
    print(decision)
    return 0 if decision.allowed else 1


if __name__ == "__main__":
    sys.exit(main())
