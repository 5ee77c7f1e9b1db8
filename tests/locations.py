"""Where the tests find the checkout, the test doubles, the released files and the reference data."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DOUBLES = ROOT / "tests" / "doubles"
RELEASED = ROOT / "tests" / "released"
SHARED = ROOT.parent / "shared"
