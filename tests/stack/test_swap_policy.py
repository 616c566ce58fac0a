import pytest

from serving.stack.swap_policy import ObservedModel, SwapPolicy, next_awake

ONE_GPU = {"a": "bc", "b": "ac", "c": "ab"}
# b needs the GPUs of both a and c.
TWO_GPUS = {"a": "b", "b": "ac", "c": "b"}
ASLEEP, NEVER_STARTED = ObservedModel(idle=99), ObservedModel(first_start_pending=True)
BUSY, BUSY_FOR_LONG = ObservedModel(in_service_for=9), ObservedModel(in_service_for=10)
IDLE = ObservedModel(in_service_for=1, idle=1)


def waiting(seconds):
    return ObservedModel(queued=1, longest_wait=seconds)


CASES = {
    "the last model starts first": ("", (NEVER_STARTED, NEVER_STARTED, NEVER_STARTED), ONE_GPU, "c"),
    "the first model starts last": ("b", (NEVER_STARTED, IDLE, ASLEEP), ONE_GPU, "a"),
    "models with no conflict start at once": ("", (NEVER_STARTED, NEVER_STARTED, NEVER_STARTED), {}, "abc"),
    "an idle model stays while nobody waits": ("a", (IDLE, ASLEEP, ASLEEP), ONE_GPU, "a"),
    "an idle model is evicted at once": ("a", (IDLE, waiting(0), ASLEEP), ONE_GPU, "b"),
    "a model is not evicted between two requests": (
        "a",
        (ObservedModel(in_service_for=1, idle=0.01), waiting(5), ASLEEP),
        ONE_GPU,
        "a",
    ),
    "a busy model keeps its GPU for a turn": ("a", (BUSY, waiting(99), ASLEEP), ONE_GPU, "a"),
    "after a turn the longest wait wins": ("a", (BUSY_FOR_LONG, waiting(1), waiting(2)), ONE_GPU, "c"),
    "a turn starts only once the model is in service": ("a", (waiting(99), waiting(50), ASLEEP), ONE_GPU, "a"),
    "a failed model holds no GPU": ("a", (ObservedModel(failed=True, queued=1), waiting(0), ASLEEP), ONE_GPU, "b"),
    "a small model does not overtake a large one": ("a", (BUSY, waiting(2), waiting(1)), TWO_GPUS, "a"),
    "a small model takes a free GPU": ("a", (BUSY, ASLEEP, waiting(1)), TWO_GPUS, "ac"),
}


@pytest.mark.parametrize("case", CASES)
def test_next_awake(case):
    awake, models, conflicts, expected = CASES[case]
    assert next_awake(set(awake), dict(zip("abc", models, strict=True)), conflicts, SwapPolicy()) == set(expected)


def test_idleness_counts_from_the_later_of_a_wake_and_a_request():
    models = {"a": ObservedModel(in_service_for=60, idle=60), "b": ObservedModel(in_service_for=1, idle=99), "c": IDLE}
    assert next_awake("abc", models, {}, SwapPolicy(idle=60)) == {"b", "c"}
