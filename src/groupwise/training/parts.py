"""Build everything that training is handed: the model, the grader, the tools and the servers."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

from groupwise.agent.pool import Agent
from groupwise.backends.common.model import LocalModel
from groupwise.backends.common.planner import gigabytes
from groupwise.backends.protocols import Backend
from groupwise.config import Config, ModelOptions
from groupwise.distributed.data_parallel import data_parallel
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.mirrored import mirrored
from groupwise.distributed.worker import Worker
from groupwise.errors import UsageError
from groupwise.eval.collectors import Harness, make_collector, open_harness
from groupwise.rewards.grader import Grader
from groupwise.rewards.protocol import ScoreGroups
from groupwise.rollout.collector import Collector
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.tokenizer import check_vocabulary, load_tokenizer
from groupwise.runs.generation_config import as_evaluated, with_tokens
from groupwise.runs.resolve import resolve
from groupwise.system import host_memory
from groupwise.training.advantages import AdvantageEstimator
from groupwise.training.distillation import Distillation
from groupwise.training.rollouts import GroupSampler


@dataclass(frozen=True)
class Parts:
    """What a step is made with. Whether ranks or servers stand behind a part is hidden here."""

    backend: Backend
    renderer: Renderer
    collector: Collector
    group_sampler: GroupSampler
    grader: Grader
    score: ScoreGroups
    """`grader.score`, or the same with the work shared among the ranks."""
    estimator: AdvantageEstimator
    harness: Harness | None
    base_model: Any
    """The `model` option, from which a saved model's missing files are copied."""
    generation: dict[str, Any]
    """A saved model's generation_config.json."""

    def for_length(self, config: Config) -> "Parts":
        """Return the parts for a config that may have another `max_completion_length`."""
        return replace(
            self,
            group_sampler=_group_sampler(self.collector, config),
            estimator=self.estimator.for_length(config.max_completion_length),
            generation=self.generation | as_evaluated(config),
        )

    def close(self) -> None:
        """Give back what is held outside this process."""
        if isinstance(self.harness, Agent):
            self.harness.close()
        self.backend.sampler.close()


def build_parts(config: Config, workers: WorkerGroup | None = None) -> Parts:
    """Load the model and the rewards, and connect the other ranks and the servers to them."""
    if config.temperature == 0:
        raise UsageError("At temperature 0 a group's completions are all the same. Try 1.")
    if config.uses_servers:  # First, since the model may take minutes to load.
        from groupwise.backends.vllm.backend import connect, served  # httpx is slow to import.

        servers = connect(config)
    harness = open_harness(config)
    earlier_peak = host_memory.peak_resident()
    worker = Worker(config, among_ranks=bool(workers))
    backend, renderer, grader = worker.backend, worker.renderer, worker.grader
    if isinstance(backend.model, LocalModel) and isinstance(backend.teacher, LocalModel):
        backend.model.planner.teacher = backend.teacher.planner
    _check_loading(backend, config.memory_limit, earlier_peak)
    if config.reference_model is not None:
        reference = ModelOptions(model=config.reference_model)
        check_vocabulary(renderer.tokenizer, reference, "reference_model")

    score: ScoreGroups = grader.score
    if workers:
        workers.worker = worker
        if config.is_spmd:
            # Describing a run changes a planner's choices, which must be the same on all hosts.
            backend = replace(mirrored(backend, workers), planner=copy(backend.planner))
        else:
            backend, shared_score = data_parallel(backend, workers, config)
            score = score if harness else shared_score  # Environments live on rank 0.
    teacher_ends: frozenset[int] = frozenset()
    if url := config.teacher_url:
        backend, teacher_ends = _with_served_teacher(backend, url, config, renderer.tokenizer)
    elif teacher := worker.backend.teacher:
        teacher_ends = _end_tokens(cast(LocalModel, teacher), config.teacher)
    if config.uses_servers:
        backend = served(backend, servers, config)
    collector = make_collector(config, renderer, backend.sampler, backend.info, harness)
    distillation = None
    if backend.teacher:
        # A `stop` string may be one token too, but it ends a reply only for the policy's user.
        ends = renderer.stop_rule(backend.info.stop_ids, ()).ids | teacher_ends
        policy_ends = collector.stop.ids & ends
        distillation = Distillation(
            backend.teacher, backend.model, config.teacher_weight, teacher_ends, policy_ends
        )
    return Parts(
        backend=backend,
        renderer=renderer,
        collector=collector,
        group_sampler=_group_sampler(collector, config),
        grader=grader,
        score=score,
        estimator=AdvantageEstimator(
            backend, renderer, config, config.max_completion_length, distillation
        ),
        harness=harness,
        base_model=config.model,
        generation=with_tokens(
            as_evaluated(config), renderer.tokenizer, sorted(collector.stop.ids)
        ),
    )


def _group_sampler(collector: Collector, config: Config) -> GroupSampler:
    # Under dropout the learner's pass is not the sampler's, so none of that can be reused.
    return GroupSampler(collector, config, config.group_size, to_learn=not config.lora_dropout)


def _check_loading(backend: Backend, limit: int | None, earlier_peak: int) -> None:
    """Refuse a limit that loading has passed. A peak from before this run is not its concern."""
    peak = backend.planner.peak_memory()
    if limit and peak > limit and host_memory.peak_resident() > earlier_peak:
        raise UsageError(
            f"Loading the model and trying it need at least {gigabytes(peak)}, but the limit is "
            f"{gigabytes(limit)}. To fit, raise memory_limit, or use a smaller model."
        )


def _end_tokens(teacher: LocalModel, source: Any) -> frozenset[int]:
    """Return a local teacher's end tokens. Some are named only by its tokenizer."""
    if not isinstance(source, str):
        return teacher.info.stop_ids
    named = resolve(source)
    options = ModelOptions(tokenizer=named.result()["tokenizer"]) if named.run else named.spec()
    return teacher.info.stop_ids | {load_tokenizer(options).eos_token_id} - {None}


def _with_served_teacher(
    backend: Backend, url: str, config: Config, tokenizer: Any
) -> tuple[Backend, frozenset[int]]:
    """Return the back end with that teacher, and the teacher's end tokens."""
    from groupwise.backends.vllm.teacher import ServedTeacher  # httpx is slow to import.

    teacher = ServedTeacher(url, config, tokenizer)
    length = min(filter(None, (backend.info.context_length, teacher.context_length)))
    only_text = "a teacher on a server is sent only text. Give it by name or folder instead."
    info = replace(backend.info, context_length=length, refuses_images=only_text)
    return replace(backend, teacher=teacher, info=info), teacher.stop_ids
