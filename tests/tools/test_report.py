import re
from html.parser import HTMLParser

import numpy as np
import pytest
from featuredb_tools import charts
from featuredb_tools.cli import main

import featuredb as fdb

DEVICE = {"bandwidth": 2e9, "iops": 8e4}
HOSTILE = '"><script>alert(1)</script><img src=x>&amp;'
SECTIONS = ["Access skew", "Hit rate against memory", "epoch time against disk", "Bytes per tier", "each batch reads"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data + " "


@pytest.fixture
def db(tmp_path):
    with fdb.open(tmp_path / "g.fdb", mode="a") as db:
        with db.write() as tx:
            tx.put("x", np.zeros((1000, 64), np.float32))
            tx.put(HOSTILE, np.zeros((1000, 128), np.float32))
        yield db


def report(db, name):
    path = db.path.parent / "page.html"
    assert main(["report", str(db.path), name, "-o", str(path)]) == 0
    page = Page(path)
    assert all(section in page.text for section in SECTIONS)
    assert not re.search(r"\b(nan|inf)\b", path.read_text("utf-8"))
    return page


def test_the_page_shows_the_plans_own_figures(db, capsys):
    # Each batch takes the same 100 rows, and 50 that it shares with its neighbours. 450 rows are never used.
    batches = [np.r_[:100, 100 + 25 * index : 150 + 25 * index] for index in range(17)]
    db.create_plan("train", batches, table="x", memory="10%", window=1, **DEVICE)
    text = report(db, "train").text
    assert "takes 66.7% of the accesses, and 45% of the rows are never asked for" in text
    assert "Served from memory 66.7% by 25.0 KiB of hot rows" in text
    assert "17 batches share 500 rows of x, stored here once each in 32 pages" in text
    main(["info", str(db.path)])
    assert re.search(r"train +x +17 +\w+ +1 +25.0 KiB", capsys.readouterr().out)


def test_the_page_is_self_contained_and_names_stay_text(db):
    db.create_plan(HOSTILE, [{"x": [1, 2], HOSTILE: [3, 4, 5]}] * 3, memory=0, **DEVICE)
    page = report(db, HOSTILE)
    assert page.text.count(HOSTILE) == 4
    assert not {"script", "img", "link", "iframe", "object"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name in ("src", "href") or name.startswith("on")]
    assert "url(" not in page.text and "@import" not in page.text


@pytest.mark.parametrize(
    ("batches", "budgets"),
    [([], {}), ([[]], {}), ([[7]], {"memory": "100%"}), ([[1, 1], [2]], {"memory": 0, "disk": 0})],
    ids=["no batches", "no rows", "all in memory", "no budget"],
)
def test_plans_with_little_to_show(db, batches, budgets):
    db.create_plan("p", [np.array(ids, np.int64) for ids in batches], table="x", **budgets, **DEVICE)
    assert "nothing for MinHash to order" in report(db, "p").text


def test_a_stale_plan_says_so(db):
    db.create_plan("p", [[1, 2], [2, 3]], table="x", **DEVICE)
    assert "refresh_plan" not in report(db, "p").text
    with db.write() as tx:
        tx.update("x", [1], np.ones((1, 64), np.float32))
    assert "refresh_plan" in report(db, "p").text


def test_only_an_earlier_report_is_overwritten(db, tmp_path, capsys):
    db.create_plan("p", [[1, 2]], table="x", **DEVICE)
    (tmp_path / "mine.html").write_text("mine")
    assert main(["report", str(db.path), "p", "-o", str(tmp_path / "mine.html")]) == 1
    assert main(["report", str(db.path), "absent", "-o", str(tmp_path / "new.html")]) == 1
    assert re.search(r"is not a report.*\n.*absent", capsys.readouterr().err)
    assert (tmp_path / "mine.html").read_text() == "mine" and not (tmp_path / "new.html").exists()


@pytest.mark.parametrize("high", [0, 1e-7, 0.3, 1, 5.54, 6.01, 97, 12345])
def test_axes_span_their_values_in_few_steps(high):
    ticks = charts.Axis("", str).ticks([0, high])
    assert ticks[0] == 0 and ticks[-1] >= high * (1 - 1e-9) and 3 <= len(ticks) <= 7
