"""Timing calls by turns, so that a drifting clock or a busy neighbour slows all of them alike."""

import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Thunk = Callable[[], object]

_LEAST_ROUNDS = 3
_SAMPLE_SECONDS = 5e-4  # far above the cost of reading a clock
_TURN_SECONDS = 0.03  # long enough to refill the caches that the previous turn emptied


class Timing(NamedTuple):
    """Seconds for one call."""

    best: float
    median: float


@dataclass(frozen=True)
class Stopwatch:
    seconds: float  # to spend on one comparison, once each call has had its least rounds
    device: torch.device | str = "cpu"
    cpu_time: bool = False
    pause: float = 0.0  # before each turn, for libraries whose idle threads keep spinning
    patience: float = math.inf  # after this long, even the least rounds are given up

    @functools.cached_property
    def clock(self) -> str:
        if torch.device(self.device).type == "cuda":
            return "events"
        return "cpu" if self.cpu_time else "wall"

    def by_turns(self, calls: Mapping[Key, Thunk]) -> dict[Key, Timing]:
        """Each call should have run once already, so that it builds and compiles nothing here.

        One whose state grows as it runs may have a `rewind()`, which starts each turn, untimed.
        """
        samples: dict[Key, list[float]] = {key: [] for key in calls}
        turn_seconds = min(_TURN_SECONDS, self.seconds / (_LEAST_ROUNDS * max(len(calls), 1)))
        collecting = gc.isenabled()
        gc.disable()
        try:
            start, rounds = time.perf_counter(), 0
            while calls and not self._enough(rounds, time.perf_counter() - start):
                for key, call in calls.items():
                    self._take_turn(call, samples[key], turn_seconds)
                rounds += 1
        finally:
            if collecting:
                gc.enable()
        return {key: Timing(min(found), statistics.median(found)) for key, found in samples.items()}

    def _enough(self, rounds: int, elapsed: float) -> bool:
        return elapsed >= self.seconds and rounds >= (
            1 if elapsed > self.patience else _LEAST_ROUNDS
        )

    def _take_turn(self, call: Thunk, samples: list[float], seconds: float) -> None:
        if self.pause:
            time.sleep(self.pause)
        if rewind := getattr(call, "rewind", None):
            rewind()
        end = time.perf_counter() + seconds
        while True:
            repeats = int(_SAMPLE_SECONDS / samples[-1]) + 1 if samples else 1
            samples.append(self._sample(call, min(repeats, 1000)))
            if time.perf_counter() >= end:
                return

    def _sample(self, call: Thunk, repeats: int) -> float:
        if self.clock == "events":
            return self._sample_by_events(call, repeats)
        clock = time.process_time if self.cpu_time else time.perf_counter
        self._synchronize()
        start = clock()
        for _ in range(repeats):
            call()
        self._synchronize()
        return max(clock() - start, 1e-9) / repeats

    def _sample_by_events(self, call: Thunk, repeats: int) -> float:
        """Where the host is the slower, the GPU waits for it, so these show the host's time."""
        stream = torch.cuda.current_stream(self.device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._synchronize()
        start.record(stream)
        for _ in range(repeats):
            call()
        end.record(stream)
        end.synchronize()
        return max(float(start.elapsed_time(end)) / 1e3, 1e-9) / repeats

    def _synchronize(self) -> None:
        if self.device == "cpu" or (kind := torch.device(self.device).type) == "cpu":
            return
        if kind == "xla":  # lazy: nothing runs until it is asked to
            import torch_xla

            torch_xla.sync(wait=True)
        elif kind == "mps":
            torch.mps.synchronize()
        else:
            torch.get_device_module(kind).synchronize(self.device)
