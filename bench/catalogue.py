"""Every workload of the fleet benchmark, by group, with the limit that its bill must keep."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bench import hard_cases
from bench.applications import rebuilt, recorded
from tests.support.workloads import FLEETS, HISTORIES, generate
from tests.support.world import OPUS

SONNET = "claude-sonnet-4-6"
APPLICATIONS = {
    "Mooncake": recorded.mooncake,
    "tau-bench": recorded.tau_bench,
    "aider": recorded.aider,
    "aider --cache-prompts": recorded.aider_caching,
    "browser-use": rebuilt.browser_use,
    "Roo Code": rebuilt.roo_code,
    "swarm": rebuilt.swarm,
    "judge": rebuilt.judge,
}
TUNING_SEED, HELD_OUT_SEED = 0, 1
GENERATED_FLEETS = 60

DIRECT, TWO_MARKERS, CHEAPER = "direct", "two markers", "the cheaper of direct and two markers"


@dataclass(frozen=True)
class Limit:
    """A bill may be `factor` times a baseline's, or times keepwarm's own on the workload that `of` names."""

    factor: float
    of: str
    once_learnt: bool = False  # Only the second half of the requests counts.


@dataclass(frozen=True)
class Workload:
    name: str
    play: Callable
    limit: Limit | None = None
    model: str = OPUS
    replicas: int = 1
    settings: dict = field(default_factory=dict)


def applications(seed, chosen=APPLICATIONS):
    limit = Limit(1.02, CHEAPER)
    return [Workload(f"{name}, seed {seed}", partial(play, seed=seed), limit) for name, play in chosen.items()]


def _hard_cases():
    for requests in (8, 20, 80):
        play = partial(hard_cases.unmarked_agent, requests=requests)
        yield Workload(f"an unmarked agent, {requests} requests", play, Limit(1.02, CHEAPER))

    texts = {
        "a rubric": hard_cases.rubric,
        "a chat log": hard_cases.chat_log,
        "a page history": hard_cases.page_history,
    }
    for name, play in texts.items():
        in_blocks = Workload(f"{name} in blocks", partial(play, in_blocks=True))
        yield in_blocks
        limit = Limit(1.5, in_blocks.name, once_learnt=True)
        yield Workload(f"{name} in one block", partial(play, in_blocks=False), limit)

    play = partial(hard_cases.behind_two_markers, workload=partial(recorded.aider, seed=TUNING_SEED))
    yield Workload("aider behind two markers", play, Limit(1.02, f"aider, seed {TUNING_SEED}"))

    yield Workload("40 users gain one tool at once", hard_cases.one_tool_on_the_second_request, Limit(1.05, DIRECT))

    plain = Workload("an early mode switch", hard_cases.early_mode_switch)
    yield plain
    yield Workload(f"{plain.name}, supersede", plain.play, Limit(1, plain.name), settings={"instructions": "supersede"})

    in_order = Workload("parallel results in order", partial(hard_cases.parallel_results, reordered=False))
    yield in_order
    play = partial(hard_cases.parallel_results, reordered=True)
    yield Workload("parallel results reordered", play, Limit(1.02, in_order.name))

    yield Workload("a bearer token is refreshed", hard_cases.refreshed_token)


def tuning():
    return {
        "applications": applications(TUNING_SEED),
        "hard cases": [*_hard_cases()],
        "fleets": [Workload(name, play) for name, play in FLEETS.items()],
        "histories": [Workload(name, play) for name, play in HISTORIES.items()],
    }


def held_out():
    """Nothing may be tuned to these."""
    return {"applications": applications(HELD_OUT_SEED)}


def generated():
    def fleet(seed):
        model, replicas = (OPUS, SONNET)[seed % 2], 3 if seed % 3 == 0 else 1
        return Workload(f"generated fleet {seed:02}", generate(seed), model=model, replicas=replicas)

    return {"generated": [fleet(seed) for seed in range(GENERATED_FLEETS)]}
