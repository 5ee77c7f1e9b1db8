"""Where the tests find the checkout, the test doubles and the reference data."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DOUBLES = ROOT / "tests" / "doubles"
SHARED = ROOT.parent / "shared"
