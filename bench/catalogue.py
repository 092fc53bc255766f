"""Every workload of the fleet benchmark, by group, with the limit that its bill must keep."""

from functools import partial

from bench import hard_cases
from bench.applications import rebuilt, recorded, unseen
from bench.workload import CHEAPER, DIRECT, NEAR_BEST_RULE, Limit, Pauses, Workload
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
UNSEEN_APPLICATIONS = {
    "OpenHands": unseen.openhands,
    "AutoGPT": unseen.autogpt,
    "smolagents": unseen.smolagents,
    "Open Deep Research": unseen.deep_research,
}
TUNING_SEED, HELD_OUT_SEED = 0, 1
GENERATED_FLEETS = 60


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

    yield Workload("a name ends a short prompt", hard_cases.name_ends_a_short_prompt, model=SONNET)

    yield Workload("a bearer token is refreshed", hard_cases.refreshed_token)


def tuning():
    """The applications, hard cases, fleets and histories. These run unless another set is named."""
    return {
        "applications": applications(TUNING_SEED),
        "hard cases": [*_hard_cases()],
        "fleets": [Workload(name, play) for name, play in FLEETS.items()],
        "histories": [Workload(name, play) for name, play in HISTORIES.items()],
    }


def held_out():
    """The applications on another seed, and four more. Nothing may be tuned to these."""
    return {"held-out applications": applications(HELD_OUT_SEED, APPLICATIONS | UNSEEN_APPLICATIONS)}


def pauses():
    """The recorded timings of Claude Code. These take minutes."""
    near_best = Limit(1, NEAR_BEST_RULE)
    return {
        "pauses": [
            Pauses("real pauses, default", Limit(0.87, DIRECT)),
            Pauses("real pauses, keep-alive", Limit(0.82, DIRECT), keep_alive=True),
            Pauses("short traces in turn, default", near_best, in_turn=True),
            Pauses("short traces in turn, keep-alive", near_best, in_turn=True, keep_alive=True),
        ]
    }


def generated():
    """Random fleets, on two models and on one or three replicas."""

    def fleet(seed):
        model, replicas = (OPUS, SONNET)[seed % 2], 3 if seed % 3 == 0 else 1
        return Workload(f"generated fleet {seed:02}", generate(seed), model=model, replicas=replicas)

    return {"generated": [fleet(seed) for seed in range(GENERATED_FLEETS)]}
