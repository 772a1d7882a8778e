"""Join the other ranks, if a launcher such as torchrun has started several."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from groupwise.backends.jax import check_environment
from groupwise.config import Config, MemoryOptions, ModelOptions, Trait, options_with
from groupwise.config.backends import capabilities
from groupwise.config.recipe import as_recipe, with_code_changed
from groupwise.distributed.follower import Follower
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.links import connect
from groupwise.distributed.worker import Worker
from groupwise.errors import UsageError
from groupwise.system.placement import Placement
from groupwise.system.ports import free_ports


def on_all_ranks(config: Config, lead: Callable[[WorkerGroup | None], Path | None]) -> Any:
    """Run `lead` on rank 0 while the other ranks serve it. Every rank returns its result."""
    place = Placement.from_environment()
    if place is None:
        return lead(None)
    _refuse_early(config.backend)
    from groupwise.backends.pytorch.process_group import broadcast_value, join_group

    if config.is_spmd:
        join_group(place, ModelOptions(device="cpu"))
        check_environment()
        from groupwise.backends.jax.devices import join_hosts

        (port,) = broadcast_value(free_ports(1))
        join_hosts(f"{place.leader_host}:{port}", place.size, place.rank)
    else:
        join_group(place, config)
    leader_settings, dtype = broadcast_value((_settings(config), config.auto_dtype))
    links = connect(place, broadcast_value)
    if place.rank:
        return _follow(Follower(place, links[0]), config.with_auto_dtype(dtype), leader_settings)
    leader = WorkerGroup(place, links)
    try:
        outcome = lead(leader)
    except BaseException as error:
        leader.abort(error)
        raise
    leader.dismiss(outcome)
    return outcome


def check_shared(workers: WorkerGroup, file: Path) -> None:
    """Refuse a run folder that some rank cannot see, since each rank saves its own shards."""
    seen = workers.broadcast("can_see", file.absolute())
    if not all(seen):
        raise UsageError(
            f"With sharding=fsdp or JAX every rank uses {file.parent}, but rank "
            f"{seen.index(False)} does not see it. Give an --output that all hosts share."
        )


def _follow(follower: Follower, config: Config, leader_settings: dict[str, Any]) -> Any:
    # What is worth a warning while loading, rank 0 warns of too.
    logging.getLogger("groupwise").addHandler(logging.NullHandler())
    try:
        # On a resume, only rank 0 need see the run, and with it what was chosen.
        unset = set(filter(config.leaves, (*options_with(Trait.CHOSEN), "sft_replay")))
        for name, value in _settings(config).items():
            if name not in unset and value != (theirs := leader_settings.get(name)):
                raise UsageError(
                    f"{name} is {value!r} here, but {theirs!r} on rank 0. Give every host "
                    "the same recipe."
                )
        follower.worker = Worker(config, among_ranks=True)
    except Exception as error:
        follower.tell(error)
    return follower.serve()


def _settings(config: Config) -> dict[str, Any]:
    """Return the options that ranks must agree on. Paths may differ, so only presence counts."""
    recipe = as_recipe(config)
    recipe |= {name: recipe[name] and "set" for name in options_with(Trait.PATH)}
    recipe = with_code_changed(recipe, os.path.basename)
    return {name: value for name, value in recipe.items() if name not in MemoryOptions.model_fields}


def _refuse_early(backend: str) -> None:
    if not capabilities(backend).spans_processes:
        raise UsageError(
            f"The {backend.upper()} back end runs in one process. Start one, or use "
            "backend=pytorch."
        )
    for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UsageError(
                f"accelerate is set up for {plugin}, but Groupwise shards by itself. Launch with "
                "--multi_gpu, and give sharding=fsdp."
            )
