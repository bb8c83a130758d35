import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from featuredb_tools import charts
from featuredb_tools.bench import chart
from featuredb_tools.cli import main

import featuredb as fdb

DEVICE = {"bandwidth": 2e9, "iops": 8e4}
HOSTILE = '"><script>alert(1)</script><img src=x>&amp;'
SVG_URL = "data:image/svg+xml;base64,"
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
        self.text += "".join(word + " " for word in data.split())

    def charts(self):
        """The texts of each, all of which must lie within the page."""
        sources = [value for name, value in self.attributes if name == "src"]
        assert all(source.startswith(SVG_URL) for source in sources)
        return [texts_of(base64.b64decode(source.removeprefix(SVG_URL))) for source in sources]


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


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
    assert not re.search(r"\b(nan|inf)\b", f"{page.text} {page.charts()}")
    return page


def test_the_page_shows_the_plans_own_figures(db, capsys):
    # Each batch takes the same 100 rows, and 50 that it shares with its neighbours. 450 rows are never used.
    batches = [np.r_[:100, 100 + 25 * index : 150 + 25 * index] for index in range(17)]
    db.create_plan("train", batches, table="x", memory="10%", window=1, **DEVICE)
    page = report(db, "train")
    text = page.text
    skew, memory, disk, tiers, *orders = page.charts()
    assert {"this trace", "100%"} <= set(skew) and "this plan" in memory and "this plan" in disk and len(orders) == 2
    assert {"25.0 KiB", "250.0 KiB", "425.0 KiB"} <= set(tiers)  # the hot rows, the table, and 17 times the former
    assert "takes 66.7% of the accesses, and 45% of the rows are never asked for" in text
    assert "Served from memory 66.7% by 25.0 KiB of hot rows" in text
    assert "17 batches share 500 rows of x, stored here once each in 32 pages" in text
    main(["info", str(db.path)])
    assert re.search(r"train +x +17 +\w+ +1 +25.0 KiB", capsys.readouterr().out)


def test_the_page_is_self_contained_and_names_stay_text(db):
    db.create_plan(HOSTILE, [{"x": [1, 2], HOSTILE: [3, 4, 5]}] * 3, memory=0, **DEVICE)
    page = report(db, HOSTILE)
    assert page.text.count(HOSTILE) == 4
    assert not {"script", "link", "iframe", "object"} & set(page.tags) and len(page.charts()) == 6
    assert not [name for name, _ in page.attributes if name == "href" or name.startswith("on")]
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


def test_a_name_in_a_chart_stays_text():
    names = [HOSTILE, r"$\nosuch$"]
    with charts.canvas(9, 2) as figure:
        charts.draw_bars(figure.subplots(), [charts.Bar(name, 0, "none") for name in names])
        svg = base64.b64decode(charts.data_url(figure).removeprefix(SVG_URL))
    assert texts_of(svg) == [*names, "none", "none"]


def test_the_benchmarks_results_are_drawn(tmp_path):
    def drawn(rows):
        (tmp_path / "rows.json").write_text(json.dumps({"rows": rows}))
        chart.draw(tmp_path / "rows.json", tmp_path / "chart.svg")
        return texts_of((tmp_path / "chart.svg").read_bytes())

    peers = [{"case": "peers", "contender": name, "seconds": s} for name, s in [("memmap", 1200), ("featuredb", 30)]]
    assert drawn(peers)[1:] == ["featuredb, from disk", "a memmap, rows only", "30 s", "1,200 s"]
    plan = {"copy_bytes": 3, "table_bytes": 1}
    epochs = [
        {"case": "epoch, disk 3x", "contender": "featuredb", "plan": plan, "ratios": {"device": 1.1}},
        {"case": "epoch, disk 3x", "contender": "memmap", "plan": None, "ratios": {"device": 12}},
    ]
    assert {'layout="auto"', "memmap", "3", "10"} <= set(drawn(epochs))
