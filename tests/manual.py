"""Runs the manual's own examples, so that they stay true."""

import re

from conftest import ROOT


def run_example(page, holding):
    """Run the one block of Python on a page that holds some text, and return its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (source,) = (block for block in blocks if holding in block)
    variables = {}
    exec(source, variables)
    return variables
