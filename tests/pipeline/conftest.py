import pytest


@pytest.fixture
def blank_reports(monkeypatch):
    """For tests that do not read the report, which takes longer to draw than a tiny run."""
    monkeypatch.setattr("eorml.report.page.render", lambda *_, **__: "a report")
    monkeypatch.setattr("eorml.report.page.picture", lambda _: {"png": "", "width": 1})
