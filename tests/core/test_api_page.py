import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()


@pytest.mark.parametrize("code", [x for x in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "assert" in x])
def test_the_examples_hold(code):
    exec(code, {})
