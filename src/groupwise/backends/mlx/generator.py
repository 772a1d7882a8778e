"""Write completions in one batch, each from its group's one prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import mlx.core as mx
import numpy as np

from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduling import Scheduler, TokenSequence
from groupwise.backends.mlx.caches import Pair, Rows, RowStates
from groupwise.backends.mlx.policy import Policy
from groupwise.backends.mlx.sampling import choose_tokens
from groupwise.backends.mlx.scoring import prompt_pairs
from groupwise.types import Progress


@dataclass(frozen=True)
class MlxGenerator:
    policy: Policy
    burst: int = 1
    """Steps between visits from the host, which builds each one while the last one runs."""

    def generate(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        policy = self.policy
        if self.burst > 1 and any(policy.recurs) and sequences[0][0].sampling.on_turn:
            # A row that ran on past its turn could not undo a recurrent state.
            replace(self, burst=1).generate(sequences, plan, progress)
            return
        requests = [group[0].request for group in sequences]
        longest = max(len(request.prompt_ids) + request.max_tokens for request in requests)
        shapes = prompt_pairs(policy, (0, 0)) if any(policy.recurs) else []  # Never computed.
        caches = [
            RowStates(plan.width, shapes[index])
            if recurs
            else Rows(plan.width, longest + self.burst)
            for index, recurs in enumerate(policy.recurs)
        ]
        scheduler = Scheduler(sequences, plan.width, plan.slots)
        prompts: dict[int, list[Pair]] = {}
        uniforms: dict[TokenSequence, np.ndarray] = {}
        parked: dict[TokenSequence, tuple[int, list[Pair]]] = {}
        tokens = 0
        while scheduler.busy:
            admitted, _ = scheduler.admit()
            prompts = {slot: prompts[slot] for slot in scheduler.slots if slot in prompts}
            parked = {each: own for each, own in parked.items() if not each.finish_reason}
            fresh = [row for row in admitted if scheduler.rows[row] not in parked]
            for row in (row for row in admitted if row not in fresh):
                sequence = scheduler.rows[row]
                _fill(caches, [row], self._resumed(sequence, *parked.pop(sequence)))
            for prompt, rows in groupby(fresh, lambda row: scheduler.rows[row].prompt):
                if prompt not in prompts:
                    prompts[prompt] = prompt_pairs(self.policy, requests[prompt].prompt_ids)
                _fill(caches, list(rows), prompts[prompt])
            uniforms = {
                row: uniforms[row] if row in uniforms else row.uniforms() for row in scheduler.rows
            }
            tokens += self._advance(uniforms, caches) if uniforms else 0
            for row in scheduler.pausing():
                sequence = scheduler.rows[row]
                length = len(sequence.request.prompt_ids) - 1 + len(sequence.ids)
                parked[sequence] = length, [cache.take(row, length) for cache in caches]
                mx.eval(parked[sequence])
            if moves := scheduler.retire()[0]:
                for cache in caches:
                    cache.move(moves)
            progress(tokens, scheduler.fraction_done)

    def _resumed(self, sequence: TokenSequence, known: int, past: Sequence[Pair]) -> list[Pair]:
        """A parked row's keys and values, with those of what it has been given."""
        ids = [*sequence.request.prompt_ids, *sequence.ids][known:-1]
        caches = self.policy.continuing(past)
        self.policy.hidden(mx.array([ids]), caches)
        return [cache.whole() for cache in caches]

    def _advance(
        self, uniforms: dict[TokenSequence, np.ndarray], caches: Sequence[Rows | RowStates]
    ) -> int:
        """One burst on the rows, which are the keys of `uniforms`. Returns the tokens written."""
        rows = list(uniforms)
        lengths = [len(row.request.prompt_ids) - 1 + len(row.ids) for row in rows]
        ids = mx.array([(row.ids or row.request.prompt_ids)[-1] for row in rows])
        steps = []
        for step in range(self.burst):
            positions = mx.array(lengths) + step
            for cache in caches:
                cache.seek(positions, max(lengths) + step + 1)
            logits = self.policy.logits(self.policy.hidden(ids[:, None], caches)[:, 0])
            # A row that has ended runs on to the end of the burst, on any numbers.
            draws = [own[(len(row.ids) + step) % len(own)] for row, own in uniforms.items()]
            ids, logprobs = choose_tokens(logits, mx.array(np.stack(draws)), rows[0].sampling)
            mx.async_eval(ids, logprobs)
            steps.append((ids, logprobs))
        before = sum(len(row.ids) for row in rows)
        for chosen in steps:
            for row, token, logprob in zip(
                rows, *(np.array(x).tolist() for x in chosen), strict=True
            ):
                row.append(token, logprob)
        return sum(len(row.ids) for row in rows) - before


def _fill(caches: Sequence[Rows | RowStates], rows: Sequence[int], prompt: Sequence[Pair]) -> None:
    for cache, pair in zip(caches, prompt, strict=True):
        cache.fill(rows, pair)
    mx.eval(prompt, [cache.stores for cache in caches])
