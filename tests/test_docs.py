import re
from pathlib import Path

import pytest

from scripts import generate_op_pages, run_doc_examples
from tests.parity.references import run_in_this_process

ROOT = Path(__file__).parent.parent


def test_the_page_of_supported_ops_is_current():
    written = generate_op_pages.PAGE.read_text(encoding="utf-8")
    assert written == generate_op_pages.page(), "run scripts/generate_op_pages.py"


def without_rounding(text):
    """Errors, and the sets and elements where they are largest, differ between machines."""
    text = re.sub(r"\d(\.\d)?e[-+]\d\d", "ERROR", text)
    text = re.sub(r"\[\d+(,[\d,]+\]  relative error)", r"[N\1", text)
    return re.sub(r"[\d,]+( of [\d,]+ values differ by more than rounding).*", r"N\1", text)


@pytest.mark.parametrize("page", run_doc_examples.pages(), ids=lambda page: page.name)
def test_the_examples_show_their_real_output(page, monkeypatch):
    run_in_this_process(monkeypatch)
    written = page.read_text(encoding="utf-8")
    real = run_doc_examples.with_real_output(written)
    assert without_rounding(written) == without_rounding(real), "run scripts/run_doc_examples.py"


def test_links_and_pointers_lead_to_pages():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
    for module in ROOT.glob("graphferry/**/*.py"):
        for pointer in re.findall(r"docs/[\w-]+\.md", module.read_text(encoding="utf-8")):
            assert (ROOT / pointer).exists(), f"{module.name} points to {pointer}"
