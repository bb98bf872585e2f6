"""Where tests find their data."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def shared(*parts):
    """A path in the folder of outside data beside the checkout. Skips the test where it is absent."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"outside data is absent: ../shared/{'/'.join(parts)}")
    return path
