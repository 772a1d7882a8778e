"""One held-out set: its problems, how they are put to the policy, and how replies are graded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.config import SET_GRADING, Config
from groupwise.config.presets import SAMPLING_PRESETS
from groupwise.data.order import fixed_subset
from groupwise.data.store import batched
from groupwise.errors import UsageError
from groupwise.eval.attempts import GradedGroups, problem_result, sample_and_grade
from groupwise.eval.collectors import make_collector
from groupwise.eval.counting import trained_among, unfit, without_repeats
from groupwise.eval.metrics import fingerprint, main_metrics
from groupwise.rewards.metrics import grading_metrics
from groupwise.rewards.protocol import Context
from groupwise.rollout import GroupParams
from groupwise.rollout.rendering import Renderer
from groupwise.runs import migrations
from groupwise.runs.display import Display
from groupwise.runs.evaluation import CURVE_SIZE, EvaluationRecord
from groupwise.runs.held_out import chose_weights
from groupwise.runs.identity import problem_ids
from groupwise.runs.logs import Record
from groupwise.tasks.registry import load_grader
from groupwise.training.parts import Parts
from groupwise.training.separation import Separation
from groupwise.types import Completion, Group, Problem, TokenIds, Transcript


class HeldOutSet:
    def __init__(self, name: str | None, separation: Separation, parts: Parts, run: Config) -> None:
        """`name` is one of `eval_sets`, or None for `eval_data`."""
        self.name = name
        self.config = config = run if name is None else run.for_set(name)
        self.grader, self._score, self._renderer = parts.grader, parts.score, parts.renderer
        if any(
            getattr(config, n) != getattr(run, n)
            for n in (*SET_GRADING, "system_prompt", "response_format")
        ):
            self.grader = load_grader(config, inherits=True)
            self._score = self.grader.score
        if name:
            self._renderer = Renderer(config.replace(tokenizer=parts.renderer.tokenizer))
        self._collector = make_collector(
            config, self._renderer, parts.backend.sampler, parts.backend.info, parts.harness
        )
        try:
            built = self.grader.build_prompts(separation.data.held_out[name], drop=True)
            distinct = built if separation.is_as_given else without_repeats(built, config)
            chosen = fixed_subset(distinct, config.eval_size)
            usable = (
                chosen if separation.is_as_given else self._curve_first(self._matchable(chosen))
            )
            self.prompts = self._collector.prompts(usable, drop_long=True)
        except UsageError as error:
            raise UsageError(f"In the held-out set {name}: {error}" if name else error) from error
        self.problems = [prompt.problem for prompt in self.prompts]
        self.problem_ids = problem_ids(self.problems)
        self.fingerprint = fingerprint(config, self.grader, self.problems)
        self.subset_of = len(distinct) if len(chosen) < len(distinct) else None
        """How many problems there were, if `eval_size` has left some out."""
        self.dropped = {
            "repeat": len(built) - len(distinct),
            "unmatchable": len(chosen) - len(usable),
        }
        """How many rows are not evaluated, by the reason."""
        reasons = trained_among(self.problems, separation.trained, config)
        if separation.is_as_given:
            reasons = unfit(self.problems, self.grader, config) | reasons
        else:  # The starting weights' score on the problems that chose them is too high.
            chose = chose_weights(run.model, run.adapter)
            for index in (i for i, key in enumerate(self.problem_ids) if key in chose):
                reasons.setdefault(index, "chose")
        self.left_out = {self.problem_ids[index]: reason for index, reason in reasons.items()}
        """The problems that are evaluated, but that no comparison counts."""
        self.curve_size = None if separation.is_as_given else CURVE_SIZE
        """The most problems in an evaluation during training."""
        self.metric = self.grader.metric
        """The untrained model's replies may show that accuracy has to give way to the reward."""
        self._baseline: Sequence[Group] | None = None
        """The untrained model's replies, for the rewards that judge side by side."""

    def attempt(
        self, step: int, context: Context, display: Display, size: int | None = None
    ) -> GradedGroups:
        """Have the policy, which is at `step`, answer the first `size` problems or all of them."""
        config = self.config
        sampling: dict[str, Any] = SAMPLING_PRESETS[config.eval_preset]
        params = GroupParams(
            config.answer_budget, config.eval_samples, policy_version=step, **sampling
        )
        label = f"Evaluating {self.name or ''}".strip()
        graded = sample_and_grade(
            self._collector, self._score, self.problems[:size], params, context, display, label
        )
        return self._beside_baseline(graded, step)

    def regrade(
        self, record: EvaluationRecord, samples: Sequence[Record], context: Context
    ) -> GradedGroups | None:
        """Grade an evaluation's saved replies as they would be now. Returns None if it cannot."""
        # An environment or an agent is gone, and a user's reward may read more than was saved.
        is_beyond_transcript = self.grader.runs_users_code or self.config.hands_over_rows
        if self.config.has_episodes and is_beyond_transcript:
            return None
        if (groups := self._saved_groups(record, samples)) is None:
            return None
        fresh = replace(context, metrics={}, columns={}, evaluating=True)
        graded = GradedGroups(groups, self._score(groups, fresh))
        return self._beside_baseline(graded, samples[0]["step"])

    def adopt_baseline(self, record: EvaluationRecord, samples: Sequence[Record]) -> None:
        """Take the untrained model's evaluation as it was logged, where it cannot be regraded."""
        self._baseline = self._saved_groups(record, samples)
        self.metric = self.grader.metric_given([p.correct for p in record.problems.values()])

    def record(self, graded: GradedGroups) -> EvaluationRecord:
        rows = graded.rows(self.config.eval_samples)
        results = [
            replace(problem_result(attempts), slip=mean(score.format_error for score in scores))
            for attempts, scores in zip(rows, graded.scores, strict=True)
        ]
        totals = {
            **main_metrics(rows, self.grader, self.metric.name),
            "format_asked": self.grader.asks_for_format(self.problems),
            **grading_metrics(graded.groups, graded.scores),
        }
        if len(results) < len(self.problems):
            totals["partial"] = True
        problems = dict(zip(self.problem_ids, results, strict=False))
        left_out = {key: reason for key, reason in self.left_out.items() if key in problems}
        totals["leaked"] = list(left_out.values()).count("trained")
        return EvaluationRecord(totals, problems, self.fingerprint, left_out=left_out)

    def has_problems_of(self, record: EvaluationRecord) -> bool:
        return (
            list(record.problems) == self.problem_ids[: CURVE_SIZE if record.is_partial else None]
        )

    def _matchable(self, problems: list[Problem]) -> list[Problem]:
        unmatchable = self.grader.unmatchable(problems)
        if not (kept := [problem for problem in problems if problem.answer not in unmatchable]):
            raise UsageError(
                f"No reply can match any held-out gold answer, such as {problems[0].answer!r:.60}. "
                "Mend them, or choose other rewards."
            )
        return kept

    @staticmethod
    def _curve_first(problems: list[Problem]) -> list[Problem]:
        """Move a random subset to the front. An environment's seeds go by a problem's place."""
        curve = set(fixed_subset(range(len(problems)), CURVE_SIZE))
        return [problems[i] for i in sorted(range(len(problems)), key=lambda i: i not in curve)]

    def _beside_baseline(self, graded: GradedGroups, step: int) -> GradedGroups:
        if step == 0:
            self._baseline = graded.groups
            scores = (score for group in graded.scores for score in group if not score.failure)
            self.metric = self.grader.metric_given([score.correct for score in scores])
        if self._baseline is None:
            return graded
        compared = self.grader.compare(
            graded.groups, graded.scores, self._baseline[: len(graded.groups)]
        )
        return replace(graded, scores=compared)

    def _saved_groups(
        self, record: EvaluationRecord, samples: Sequence[Record]
    ) -> list[Group] | None:
        """Return an evaluation's replies, unless some are missing or are to other problems."""
        size = self.config.eval_samples
        if not self.has_problems_of(record) or len(samples) != size * len(record.problems):
            return None
        groups = []
        for prompt, replies in zip(self.prompts, batched(samples, size), strict=False):
            completions = tuple(self._saved_reply(sample, prompt.ids) for sample in replies)
            groups.append(
                Group(prompt.problem, prompt.ids, completions, prompt.prefill, prompt.media)
            )
        return groups

    def _saved_reply(self, sample: Record, prompt_ids: TokenIds) -> Completion:
        """A reward may read a reply's ids and its transcript, so those are restored as well."""
        ids = migrations.reply_ids(sample, self._renderer.tokenizer)
        transcript = None
        if "messages" in sample:
            failure = sample.get("failure") if sample["ending"] == "failure" else None
            transcript = Transcript(sample["messages"], sample["ending"], failure=failure)
        return replace(
            Completion.from_text(sample["completion"], sample["finish_reason"]),
            ids=ids,
            transcript=transcript,
            has_channels=self._renderer.has_channels(ids, prompt_ids),
        )
