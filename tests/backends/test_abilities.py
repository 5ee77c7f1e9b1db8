"""The optional abilities of backends and engines."""

import pytest

from pytest_infer import HasSource, SupportsTime
from pytest_infer.backends.abilities import has


class Tool:
    source = "estimated"

    def time(self, inputs, seconds, min_calls):
        return [1.0], 1.0


class Wrapper:
    def __getattr__(self, name):
        return getattr(Tool(), name)


class Counter:
    time = 0


@pytest.mark.parametrize(("subject", "able"), [(Tool(), True), (Wrapper(), True), (Counter(), False)])
def test_an_ability_needs_only_its_member(subject, able):
    assert has(subject, SupportsTime) == has(subject, HasSource) == able


def test_inheriting_an_ability_refuses_a_misspelt_member():
    class Misspelt(SupportsTime):
        def timing(self, inputs, seconds, min_calls):
            return [1.0], 1.0

    with pytest.raises(TypeError, match="time"):
        Misspelt()
