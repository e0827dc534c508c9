"""The Python examples in the README and the manual run. A page's blocks share their names."""

import re

import pytest

from tests.support import ROOT

PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    names = {"__name__": "example"}
    for block in PAGES[page]:
        exec(block, names)
    assert any("fastrnn" in repr(getattr(value, "__module__", value)) for value in names.values())
