import pytest

from serving.stack.steps import (
    Announce,
    DesiredState,
    ObservedEngine,
    ObservedGateway,
    ObservedState,
    Reap,
    ReapGateway,
    StartGateway,
    Stop,
    Transition,
    next_steps,
)

ENGINES = {"a-1": "a", "a-2": "a", "b": "b"}
OFF, LOADING, CHECKING, FAILED = (ObservedEngine(state) for state in ("off", "starting", "up", "failed"))
SERVING, DRAINING, FALLING_ASLEEP, ASLEEP = (
    ObservedEngine(state, has_served=True) for state in ("up", "draining", "falling asleep", "asleep")
)
DRAINED = ObservedEngine("draining", has_served=True, drained=True)
FAILED_START = ObservedEngine("starting", failure="exited with status 0")
APART = DesiredState(engines=ENGINES, awake="ab")
ONE_GPU = {"a-1": ["a-1", "b"], "b": ["a-1", "b"]}
SIDE_BY_SIDE = DesiredState(engines=ENGINES, awake="ab", neighbours=ONE_GPU)
SWAP_TO_B = DesiredState(engines=ENGINES, awake="b", conflicts={"a": "b", "b": "a"}, neighbours=ONE_GPU)


def observed(*engines, announced="ab", **rest):
    return ObservedState(engines=dict(zip(ENGINES, engines, strict=True)), announced=announced, **rest)


def crashed(crashes):
    return ObservedEngine("up", "was killed", has_served=True, crashes=crashes)


CASES = {
    "desired engines are started": (
        APART,
        observed(LOADING, OFF, OFF),
        [Transition("a-2", "start"), Transition("b", "start")],
    ),
    "a steady stack needs nothing": (APART, observed(SERVING, SERVING, SERVING), []),
    "a model is announced once": (APART, observed(SERVING, SERVING, SERVING, announced="b"), [Announce("a")]),
    "a model that has not passed the guard is not announced": (
        APART,
        observed(CHECKING, LOADING, SERVING, announced=""),
        [Announce("b")],
    ),
    "a model is not announced before a conflicting first start": (
        SWAP_TO_B,
        observed(ASLEEP, ASLEEP, LOADING, announced="", first_start_pending="b"),
        [],
    ),
    "a failed first start stays down": (APART, observed(FAILED_START, LOADING, LOADING), [Reap("a-1", None)]),
    "only the last engine's failure ends the run": (
        APART,
        observed(FAILED_START, FAILED, FAILED_START),
        [Reap("a-1", None), Reap("b", None, last=True)],
    ),
    "the backoff grows with each crash": (
        APART,
        observed(crashed(0), crashed(3), FAILED),
        [Reap("a-1", 0), Reap("a-2", 30)],
    ),
    "a crash loop stops": (APART, observed(FAILED, FAILED, crashed(4)), [Reap("b", None, last=True)]),
    "an engine waits out its backoff": (APART, observed(ObservedEngine(backing_off=True), SERVING, SERVING), []),
    "the gateway is restarted without limit": (
        APART,
        observed(SERVING, SERVING, SERVING, gateway=ObservedGateway(failure="was killed", crashes=99)),
        [ReapGateway("was killed", 30)],
    ),
    "the gateway waits out its backoff": (
        APART,
        observed(SERVING, SERVING, SERVING, gateway=ObservedGateway(running=False, backing_off=True)),
        [],
    ),
    "the gateway restarts after its backoff": (
        APART,
        observed(SERVING, SERVING, SERVING, gateway=ObservedGateway(running=False)),
        [StartGateway()],
    ),
    "one engine starts at a time on a GPU": (SIDE_BY_SIDE, observed(OFF, SERVING, OFF), [Transition("a-1", "start")]),
    "a swap begins with a drain": (SWAP_TO_B, observed(SERVING, ASLEEP, ASLEEP), [Transition("a-1", "drain")]),
    "requests finish before a sleep": (SWAP_TO_B, observed(DRAINING, DRAINED, ASLEEP), [Transition("a-2", "sleep")]),
    "nothing wakes while a conflicting model falls asleep": (SWAP_TO_B, observed(ASLEEP, FALLING_ASLEEP, ASLEEP), []),
    "a model wakes once its GPU is free": (SWAP_TO_B, observed(ASLEEP, FAILED, ASLEEP), [Transition("b", "wake")]),
    "a stopped model starts once its GPU is free": (SWAP_TO_B, observed(OFF, OFF, OFF), [Transition("b", "start")]),
}


@pytest.mark.parametrize("case", CASES)
def test_next_steps(case):
    desired, state, steps = CASES[case]
    assert next_steps(desired, state) == steps


def test_a_stop_waits_only_for_engines_that_may_have_requests():
    desired = DesiredState(engines=ENGINES, awake="ab", stop=True)
    assert next_steps(
        desired, observed(ASLEEP, DRAINING, crashed(0), gateway=ObservedGateway(failure="was killed"))
    ) == [Stop(("a-2",))]
