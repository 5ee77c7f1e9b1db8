"""The parser of options that the backends share."""

import pytest

from pytest_infer import settings
from pytest_infer.backends.options import parse_options, with_prefix
from pytest_infer.errors import InputError

PARSERS = {"raw_io": settings.switch, "workspace_mb": settings.count, "delegate.*": str}


def test_values_are_parsed_and_a_prefix_takes_any_name():
    given = {"raw_io": "Yes", "workspace_mb": 64, "delegate.threads": 2, "delegate.a.b[0]": "x"}
    parsed = parse_options(given, PARSERS, "Backend b")
    assert parsed == {"raw_io": True, "workspace_mb": 64, "delegate.threads": "2", "delegate.a.b[0]": "x"}
    assert with_prefix(parsed, "delegate.") == {"threads": "2", "a.b[0]": "x"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rawio": 1}, "Backend b has no option 'rawio'. Did you mean 'raw_io'?"),
        ({"NUM_THREADS": 2}, "Backend b has no option 'NUM_THREADS'. Set threads with --infer-threads=N."),
        ({"raw_io": "maybe"}, "The option raw_io cannot be 'maybe': give true or false."),
    ],
)
def test_a_bad_option_is_named_with_its_fix(options, message):
    with pytest.raises(InputError) as raised:
        parse_options(options, PARSERS, "Backend b")
    assert str(raised.value) == message
