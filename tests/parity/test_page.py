from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from graphferry.cli import main
from tests.parity.models import onnx_model, saved

pytestmark = pytest.mark.usefixtures("in_process")
MARKUP = '</title><blink a="b">$rows & \'</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key in ("href", "src")]

    def handle_data(self, data):
        self.words += data


def model(op, path):
    model = onnx_model(f"(float[9] x) => (y) {{ a = Sin(x) b = {op}(a) y = Neg(b) }}")
    _, middle, last = model.graph.node
    middle.name = middle.output[0] = last.input[0] = MARKUP
    return str(saved(model, path))


@pytest.mark.parametrize(
    ("op", "status", "verdict"), [("Relu", 0, "Verified"), ("Elu", 1, "differ")]
)
def test_the_page_stands_alone_and_shows_names_as_text(tmp_path, op, status, verdict):
    words = [model("Relu", tmp_path / "a.onnx"), "--against", model(op, tmp_path / "b.onnx")]
    result = CliRunner().invoke(main, ["verify", *words, "--html", str(tmp_path / "p.html")])
    assert result.exit_code == status, result.output
    page = Page(tmp_path / "p.html")
    assert verdict in page.words and MARKUP in page.words
    assert [page.tags.count(tag) for tag in ("blink", "script", "svg", "table")] == [0, 1, 2, 1]
    assert page.links and all(link.startswith("#") for link in page.links)


def test_the_page_never_replaces_a_model(tmp_path):
    path = model("Relu", tmp_path / "a.onnx")
    result = CliRunner().invoke(main, ["verify", path, "--html", path])
    assert result.exit_code == 2 and "overwrite" in result.stderr
