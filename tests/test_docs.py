import re
import runpy

import pytest
from support import ROOT

import eorml as eo

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("studies/*/README.md")),
]
EXAMPLES = {
    f"{page.name} {index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run_and_print(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {})
    assert capsys.readouterr().out.strip()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_references_match_the_code():
    for page, content in runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]().items():
        assert page.read_text() == content, "run scripts/reference.py"


def test_the_stub_that_editors_read_names_real_things():
    assert (ROOT / "eorml/py.typed").exists() and len(eo.__all__) > 60
    for name in eo.__all__:
        assert getattr(eo, name).__name__ == name
