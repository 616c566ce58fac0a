import pytest

from serving.stack.swap_policy import ObservedModel, SwapPolicy, next_awake

ONE_CARD = {"a": "bc", "b": "ac", "c": "ab"}
# b needs both the card of a and that of c.
TWO_CARDS = {"a": "b", "b": "ac", "c": "b"}
RESTING, UNTRIED = ObservedModel(idle=99), ObservedModel(untried=True)
BUSY, BUSY_FOR_LONG = ObservedModel(in_service_for=9), ObservedModel(in_service_for=10)
IDLE = ObservedModel(in_service_for=1, idle=1)


def waiting(seconds):
    return ObservedModel(queued=1, longest_wait=seconds)


CASES = {
    "the last one is tried first": ("", (UNTRIED, UNTRIED, UNTRIED), ONE_CARD, "c"),
    "and the first one last": ("b", (UNTRIED, IDLE, RESTING), ONE_CARD, "a"),
    "models with no rival start at once": ("", (UNTRIED, UNTRIED, UNTRIED), {}, "abc"),
    "an idle model stays while nobody waits": ("a", (IDLE, RESTING, RESTING), ONE_CARD, "a"),
    "and yields at once": ("a", (IDLE, waiting(0), RESTING), ONE_CARD, "b"),
    "but not between two requests": (
        "a",
        (ObservedModel(in_service_for=1, idle=0.01), waiting(5), RESTING),
        ONE_CARD,
        "a",
    ),
    "a busy one has its turn": ("a", (BUSY, waiting(99), RESTING), ONE_CARD, "a"),
    "and then the longest wait wins": ("a", (BUSY_FOR_LONG, waiting(1), waiting(2)), ONE_CARD, "c"),
    "a turn begins with service": ("a", (waiting(99), waiting(50), RESTING), ONE_CARD, "a"),
    "a failed model holds no card": ("a", (ObservedModel(failed=True, queued=1), waiting(0), RESTING), ONE_CARD, "b"),
    "a small model does not overtake a large one": ("a", (BUSY, waiting(2), waiting(1)), TWO_CARDS, "a"),
    "nor is it kept from a free card": ("a", (BUSY, RESTING, waiting(1)), TWO_CARDS, "ac"),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_awake(case):
    awake, models, rivals, expected = CASES[case]
    assert next_awake(set(awake), dict(zip("abc", models, strict=True)), rivals, SwapPolicy()) == set(expected)


def test_idleness_counts_from_the_later_of_a_wake_and_a_request():
    models = {"a": ObservedModel(in_service_for=60, idle=60), "b": ObservedModel(in_service_for=1, idle=99), "c": IDLE}
    assert next_awake("abc", models, {}, SwapPolicy(idle=60)) == {"b", "c"}
