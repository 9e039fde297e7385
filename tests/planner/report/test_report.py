import html
import json
import re
from html.parser import HTMLParser

import pytest
from browser import BROWSER, browse
from planning_commands import RESULTS_V1, autopar, write_model

from autopar.costmodel.profiles import load_cluster
from autopar.planner.report.page import calibration_curves, render_report
from autopar.planner.results.saved import SavedResults, load_plan

PROFILE = RESULTS_V1.parent / "cluster_v1.json"
WATCH = """<script>
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));
</script>"""
# Clicks as a user does, and notes what the page shows after each click.
DRIVE = """<script>
const pause = () => new Promise((resume) => setTimeout(resume, 600));
const all = (selector) => [...document.querySelectorAll(selector)];
const shown = (selector) => all(selector).filter((e) => e.offsetParent).map((e) => e.textContent);
const look = () => ({
  headings: shown("h2"), lines: shown("pre"), row: shown("[aria-current=true] td")[0] ?? null,
  bars: all("#timeline .bars .point").length,
});
async function click(marker) {
  const box = marker.getBoundingClientRect();
  const at = { clientX: box.x + box.width / 2, clientY: box.y + box.height / 2, bubbles: true };
  for (const type of ["mousemove", "mousedown", "mouseup"]) {
    document.querySelector("#pareto .nsewdrag").dispatchEvent(new MouseEvent(type, at));
    await pause();
  }
  return look();
}
(async () => {
  await pause();
  const markers = (trace) => all("#pareto .scatterlayer .trace")[trace].querySelectorAll(".point");
  const seen = { drawn: all(".js-plotly-plot").map((plot) => plot.id), first: look() };
  const paint = (selector, property) => getComputedStyle(all(selector)[0])[property];
  seen.colours = {
    page: [paint("section", "backgroundColor"), paint("h2", "color"), paint(".winner", "color")],
    plot: [
      paint(".main-svg", "backgroundColor"), paint(".xtick text", "fill"),
      paint(".bars path", "fill"),
    ],
  };
  seen.overflows = [document.documentElement, ...all("header .scrolls, .front .scrolls")]
    .some((box) => box.scrollWidth > box.clientWidth);
  seen.point = await click(markers(2)[2]);
  seen.tried = await click(markers(1)[1]);
  all("#front tbody tr")[1].click();
  await pause();
  seen.row = look();
  document.documentElement.innerHTML = "<body></body>";
  document.body.textContent = JSON.stringify({ ...seen, errors });
})();
</script>"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    saved = SavedResults(RESULTS_V1)
    plans = [load_plan(RESULTS_V1 / point["context"]) for point in saved.summary["pareto"]]
    return render_report(saved.summary, saved.details, plans, load_cluster(PROFILE), "out")


def test_the_report_refers_to_no_other_file(report):
    page = Page(report)
    assert not page.attributes & {"src", "href"}
    assert page.tags.count("script") == 3


def test_users_names_stay_text(tmp_path):
    model = write_model(tmp_path / "<img src=x>.py", ('"layers"', '"<script>"'))
    folder = tmp_path / "<" / "script><img src=y>"
    flags = ("--cluster", "1xh100", "--trials", 1, "--sampler", "random", "--out", folder)
    assert autopar("tune", model, *flags).status == 0
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert page.tags.count("script") == 3 and "img" not in page.tags
    assert "<script>.[0-3].up.weight" in page.texts
    assert any(text.startswith("autopar run") and str(folder) in text for text in page.texts)
    data = json.loads(next(text for text in page.texts if text.startswith('{"cap"')))
    assert str(model) in data["tried"][0]["line"]


def test_curves_pass_through_the_measured_points():
    curves = calibration_curves(load_cluster(PROFILE))
    bf16 = next(curve for curve in curves["matmul"] if curve["name"] == "bf16")
    rate = 2 * 1024**3 / 4e-5 / 1e12
    assert bf16["points"] == [pytest.approx((1024, rate))]
    assert dict(bf16["line"])[1024] == pytest.approx(rate)
    within, across = (curve for curve in curves["collectives"] if curve["name"] == "allreduce")
    assert len(within["points"]) == 2 and len(across["points"]) == 1
    for size, rate in within["points"]:
        assert dict(within["line"])[size] == pytest.approx(rate)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize(("dark", "width"), [(False, 1400), (True, 500)])
def test_choosing_a_point_shows_its_plan_and_launch_line(report, tmp_path, dark, width):
    page = tmp_path / "report.html"
    page.write_text(report.replace("<head>", "<head>" + WATCH, 1) + DRIVE, encoding="utf-8")
    dom = browse(page, "--dump-dom", width=width, dark=dark)
    finished = re.search(r"<body>(\{.*\})</body>", dom)
    assert finished, "the page's scripts stopped early"
    seen = json.loads(html.unescape(finished[1]))
    assert seen["errors"] == []
    assert seen["colours"]["plot"] == seen["colours"]["page"] and not seen["overflows"]
    assert (seen["colours"]["page"][0] == "rgb(255, 255, 255)") != dark
    plots = ["pareto", "time", "memory", "timeline", "convergence", "matmul", "collectives"]
    assert seen["drawn"] == plots
    for step, number, plan in (
        ("first", 0, "zero_bubble"),
        ("point", 2, "tp=4"),
        ("row", 1, "1f1b"),
    ):
        (launch,) = seen[step]["lines"]
        assert launch.endswith(f"--context out/pareto/{number}.pkl")
        assert seen[step]["row"] == str(number) and plan in seen[step]["headings"][1]
    assert seen["first"]["bars"] > seen["row"]["bars"] > seen["point"]["bars"] >= 8
    assert "does not fit" in seen["tried"]["headings"][1] and seen["tried"]["row"] is None
    assert "--mesh dp=2,pp=2" in seen["tried"]["lines"][0]
