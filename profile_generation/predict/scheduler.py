"""The simulated engine: it takes requests, plans steps by the learned rules and prices them."""

from __future__ import annotations

import math
from bisect import insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from profile_generation.predict.cache import cache_need
from profile_generation.predict.model import Engine

_BY_END = attrgetter("last_step")


@dataclass(slots=True, eq=False)
class Request:
    start_ms: float
    #: When it reaches the engine's queue.
    queued_ms: float
    #: The tokens in the cache once its prompt is read, and how many of them are still to read.
    held: int
    unread: int
    #: The steps that are still to give it a chunk, its prefill among them.
    steps_left: int
    first_held: bool
    first_ms: float = math.nan
    last_ms: float = math.nan
    #: While it decodes, these stand in for `steps_left` and `held`, so that a step need not visit it.
    last_step: int = 0
    held_at_step_0: int = 0
    #: Its place in the order of admission.
    admitted: int = 0


class SimulatedEngine:
    """Decoding steps between which nothing changes are taken together, so the work grows with the requests."""

    def __init__(self, engine: Engine) -> None:
        self.costs, self.rules = engine.costs, engine.scheduler
        self._rebuilds = bool(self.costs.join_ms(1, 1) or self.costs.leave_ms(1, 1))
        self.now_ms = 0.0
        #: The next step can take the requests that were queued by this time.
        self.planned_ms = 0.0
        self.waiting: deque[Request] = deque()
        #: In the order in which they will end.
        self.decoding: list[Request] = []
        #: The request whose prompt the last step cut off.
        self.partial: Request | None = None
        #: Each gap between chunks, and how many chunks had it.
        self.gaps: list[tuple[float, int]] = []
        self.peaks = {"sequences": 0, "context_tokens": 0, "prefill_tokens": 0}
        self.limits_reached: set[str] = set()
        #: Counts the simulation's own work, in units of about a microsecond.
        self.effort = 0
        self._step = self._last_prefill_step = self._admissions = self._held_at_step_0 = 0
        self._decoded_ms = 0.0
        #: Those that joined since the last decoding step, and those that the last step ended.
        self._joined: list[Request] = []
        self._ended: list[Request] = []
        #: Only the end of a request can let the next one in.
        self._full = False

    @property
    def idle(self) -> bool:
        return not (self.decoding or self.waiting or self.partial)

    def advance(self, next_arrival_ms: float) -> list[Request]:
        """Take one step, or several that are alike, and return the requests that ended."""
        rules, costs = self.rules, self.costs
        self.effort += 5
        free_steps = self._make_room()
        prefilled, step_ms = self._prefill() if self.partial or self.waiting else ([], None)
        steps, decodes = 1, bool(self.decoding) and (rules.mixed or step_ms is None)
        rebuild_ms = self._rebuild_ms(decodes) if self._rebuilds else 0.0
        if step_ms is None:
            if not decodes:  # nothing fitted beside the requests that had just ended
                self._ended, self._full, self.planned_ms = [], False, self.now_ms
                return []
            if not (self._joined or rebuild_ms or (self.waiting and not self._full)):
                steps = min(self.decoding[0].last_step - self._step, free_steps)
            if steps > 1 and not self._full:
                slowest_ms = costs.step + self._decode_ms(steps)
                steps = max(1, int(min(steps, (next_arrival_ms - self.now_ms) / slowest_ms)))
            step_ms = costs.step + self._decode_ms((steps - 1) / 2)
        elif rules.mixed:
            step_ms += costs.step + (self._decode_ms(0) if decodes else 0)
        step_ms += rebuild_ms
        self.now_ms += steps * step_ms
        self._ended = []
        if decodes:
            self._decode(steps, step_ms)
        for request in prefilled:
            self._join(request)
        ahead = rules.plans_ahead and (self.decoding or self.partial)
        self.planned_ms = self.now_ms - step_ms * (1 - rules.launch_share) if ahead else self.now_ms
        if self._ended:
            self._full = False
        return self._ended

    def _context(self) -> int:
        return self._held_at_step_0 + len(self.decoding) * self._step

    def _longest(self) -> int:
        self.effort += len(self.decoding) // 16
        return max([each.held_at_step_0 for each in self.decoding], default=0) + self._step

    def _rebuild_ms(self, decodes: bool) -> float:
        costs, count = self.costs, len(self.decoding)
        joins = decodes and 0 < len(self._joined) < count
        if not (joins or self._ended):
            return 0.0
        longest = self._longest() if costs.join_token or costs.leave_token else 0
        cost_ms: float = costs.join_ms(count, longest) if joins else 0.0
        return cost_ms + (costs.leave_ms(count, longest) if self._ended else 0.0)

    def _decode_ms(self, steps_on: float) -> float:
        count = len(self.decoding)
        longest = self._longest() + steps_on if self.costs.padded_context_token else 0
        cost_ms: float = self.costs.decode_ms(count, self._context() + count * steps_on, longest)
        return cost_ms

    def _decode(self, steps: int, step_ms: float) -> None:
        now_ms, decoding = self.now_ms, self.decoding
        gap_ms = step_ms if steps > 1 else now_ms - self._decoded_ms
        self.gaps.append((gap_ms, steps * (len(decoding) - len(self._joined))))
        for request in self._joined:
            if math.isnan(request.first_ms):
                request.first_ms = now_ms
            else:
                self.gaps.append((now_ms - request.last_ms, 1))
        self._joined, self._decoded_ms = [], now_ms
        self._step += steps
        if decoding[0].last_step <= self._step:
            self.peaks["sequences"] = max(self.peaks["sequences"], len(decoding))
            self.peaks["context_tokens"] = max(self.peaks["context_tokens"], self._context())
        while decoding and decoding[0].last_step <= self._step:
            request = decoding.pop(0)
            self._held_at_step_0 -= request.held_at_step_0
            request.held, request.last_ms = request.held_at_step_0 + self._step, now_ms
            self._ended.append(request)

    def _join(self, request: Request) -> None:
        """Its prompt is read, which gives it a token."""
        self.effort += 10
        if not math.isnan(request.first_ms):
            self.gaps.append((self.now_ms - request.last_ms, 1))
        elif not (request.first_held and request.steps_left > 1):
            request.first_ms = self.now_ms
        request.last_ms = self.now_ms
        if request.steps_left == 1:
            self._ended.append(request)
            return
        request.last_step = self._step + request.steps_left - 1
        request.held_at_step_0 = request.held + 1 - self._step
        self._held_at_step_0 += request.held_at_step_0
        insort(self.decoding, request, key=_BY_END)
        self._joined.append(request)

    def _batch(self) -> list[tuple[int, int]]:
        step = self._step
        self.effort += len(self.decoding) // 4
        batch = [(each.last_step - step, each.held_at_step_0 + step) for each in self.decoding]
        return [*batch, (self.partial.steps_left, self.partial.held)] if self.partial else batch

    def _make_room(self) -> int:
        """Preempt the newest requests until the batch fits. Returns for how many steps it is sure to."""
        rules, size = self.rules, self.rules.cache_size
        if size is None or rules.cache_rule != "growing" or not self.decoding:
            return 1 << 62
        spare = size - self._context() - (self.partial.held if self.partial else 0)
        if (steps := spare // len(self.decoding) - 2 * rules.block_tokens) > 0:
            return steps
        while len(batch := self._batch()) > 1 and cache_need("growing", batch, rules.block_tokens) > size:
            if request := self.partial:
                self.partial = None
            else:
                request = max(self.decoding, key=attrgetter("admitted"))
                self.decoding.remove(request)
                self._held_at_step_0 -= request.held_at_step_0
                request.held = request.held_at_step_0 + self._step
                request.steps_left = request.last_step - self._step
                if request in self._joined:
                    self._joined.remove(request)
                else:
                    request.last_ms = self._decoded_ms
            request.unread = request.held
            self.waiting.appendleft(request)
            self.limits_reached.add("cache_size")
            self._full = True
        return 1

    def _company(self) -> int:
        """How many requests must join together."""
        patience, waited = self.rules.company_steps, self._step - self._last_prefill_step
        if not (patience and self.decoding):
            return 1
        return int(company_needed(len(self.decoding), waited, patience)) if waited else 1 << 62

    def _prefill(self) -> tuple[list[Request], float | None]:
        """The requests whose prompts the next step finishes, and what its prompts cost. None if it has none."""
        rules = self.rules
        room = (rules.token_budget or math.inf) - (len(self.decoding) if rules.mixed else 0)
        if room <= 0:
            return [], None
        chosen = self._admit(room - self.partial.unread if self.partial else room)
        if self.partial:
            chosen.insert(0, self.partial)
        if not chosen:
            return [], None
        tokens = longest = 0
        attended = 0.0
        for request in chosen:
            part = int(min(request.unread, room - tokens))
            request.unread -= part
            tokens += part
            attended += part * (request.held - request.unread - part / 2)
            longest = max(longest, part)
        cost_ms = self.costs.prefill_ms(len(chosen), tokens, attended, longest)
        self.peaks["prefill_tokens"] = max(self.peaks["prefill_tokens"], tokens)
        self._last_prefill_step = self._step
        self.partial = chosen.pop() if chosen[-1].unread else None
        return chosen, cost_ms

    def _admit(self, room: float) -> list[Request]:
        """Take from the queue what the rules let in, until `room` tokens are used."""
        rules, company = self.rules, 1 if self.partial else self._company()
        if self._full or room <= 0 or len(self.waiting) < company:
            return []
        # A step that is planned ahead cannot use what the step before it frees.
        lingering = self._ended if self.planned_ms < self.now_ms else []
        running = len(self.decoding) + len(lingering) + bool(self.partial)
        batch = [*self._batch(), *((0, each.held) for each in lingering)] if rules.cache_size else []
        chosen: list[Request] = []
        limit, latest_ms = None, math.inf
        for request in self.waiting:
            if room <= 0 or request.queued_ms >= latest_ms:
                break
            if running + len(chosen) >= (rules.max_sequences or math.inf):
                limit = "max_sequences"
                break
            if rules.cache_size:
                batch.append((request.steps_left, request.held))
                self.effort += 2 + len(batch) // 4
                if (
                    len(batch) > 1
                    and cache_need(rules.cache_rule, batch, rules.block_tokens) > rules.cache_size
                ):
                    batch.pop()
                    limit = "cache_size"
                    if not rules.overtake_ms:
                        break
                    latest_ms = min(latest_ms, request.queued_ms + rules.overtake_ms)
                    continue
            chosen.append(request)
            room -= request.unread
        if limit:
            self.limits_reached.add(limit)
            # A peak moves as the batch goes on, so under those rules a request may fit before any ends.
            settled = rules.cache_rule in ("growing", "reserved") and not rules.overtake_ms
            self._full = not (chosen or lingering) and (settled or limit == "max_sequences")
        for request in chosen:
            self.waiting.remove(request)
            self._admissions += 1
            request.admitted = self._admissions
        return chosen


def company_needed(batch: Any, waited_steps: Any, patience_steps: Any) -> Any:
    """Of numbers or arrays. The prefill itself counts as the first step of the wait."""
    return batch * (patience_steps - waited_steps - 1) // patience_steps
