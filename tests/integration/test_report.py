"""The report, as headless Chromium shows it."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

import groupwise
from groupwise.rollout.rendering import Renderer
from groupwise.runs.folder import RunFolder, read_log
from groupwise.runs.report import charts, live, write_report
from groupwise.runs.thumbnails import LoggedImage, keep_thumbnails
from groupwise.system.images import read_image
from tests.helpers.logs import Logs
from tests.helpers.pictures import colour_of, png
from tests.helpers.reports import page_data
from tests.helpers.task import HELD_OUT, ROWS, digits

HOSTILE = (
    "\n</pre></td></table></script><script>document.title='run'</script><think>a & b</think>"
    "<img src=x onerror=\"document.title='run'\"><style>body{display:none}</style>{{ 7*7 }}<!--"
)


@pytest.fixture
def visit():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not (program or os.environ.get("CI")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        # The page's own policy is on, and says on the console if it has had to block anything.
        page, trouble = browser.new_page(offline=True), []
        page.on("request", lambda r: r.url.endswith(".html") or trouble.append(r.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)

        def open_page(path):
            page.goto(Path(path).resolve().as_uri())
            return page

        yield open_page
        browser.close()
    assert not trouble


@pytest.mark.slow
def test_one_run(train, visit, monkeypatch):
    reply = Renderer.reply
    monkeypatch.setattr(Renderer, "reply", lambda *args: HOSTILE + reply(*args))

    def rare(completions, trainer_state):
        return [50 * (trainer_state.global_step == 2 and i == 5) for i in range(len(completions))]

    def by_prompt(prompts):
        return [i * ("<b>" in prompt) for i, prompt in enumerate(prompts)]

    by_prompt.__name__ = "<i>mine"
    rows = [{"prompt": "<b>Say</b> it", "answer": "<u>"}, ROWS[0]]
    held_out = [row | {"prompt": f"{row['prompt']} again"} for row in rows]
    run = train(
        data=rows,
        eval_data=held_out,
        steps=6,
        rewards=[rare, by_prompt],
        output="<s>run",
        system_prompt=HOSTILE,
    )
    page = visit(run.path / "report.html")

    assert page.title() == "<s>run · Groupwise"
    assert page.locator("img, think, u, s, body style, pre *").count() == 0
    assert page.locator("script").count() == 2
    assert page.locator("p").first.inner_text() == run.summary["verdict"]
    assert "completions are cut off" in "".join(page.locator(".diagnosis").all_inner_texts())
    assert (
        page.locator("#curves .line").evaluate_all("l => l.map(e => e.getBBox().width > 100)")
        == [True] * 6
    )
    assert page.locator(".reward h3").last.inner_text().startswith("<i>mine")
    outliers = page.locator(".reward").first.locator(".outliers summary")
    assert outliers.all_inner_texts() == ["50 at step 3"]

    page.get_by_role("spinbutton", name="Step").fill("2")
    assert page.locator(".group:visible").count() == 2
    page.locator("#kind").select_option(label="Not flat")
    group = page.locator(".group:visible")
    group.locator("summary").click()
    samples = [s for s in read_log(run, "samples") if s["step"] == 2 and s["advantage"]][::-1]
    assert group.locator(".advantage").all_inner_texts() == ["+1.16", "+0.39", "-0.39", "-1.16"]
    assert group.locator("td pre").all_text_contents() == [s["completion"] for s in samples]

    page.get_by_label("Search groups").fill("</SCRIPT><script>")
    assert set(group.locator("mark").all_text_contents()) == {"</script><script>"}

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def cells(page, table):
    rows = page.locator(f"#{table} tr:has(td)").all()
    return [[text.strip() for text in row.locator("td").all_inner_texts()] for row in rows]


def wait_a_minute(page):
    page.evaluate("() => { const now = Date.now; Date.now = () => now() + 60_000 }")


@pytest.mark.slow
def test_a_user_watches_a_run(train, visit, monkeypatch):
    monkeypatch.setattr(live, "SHORTEST_PAUSE", 0)
    monkeypatch.setattr(live, "TIME_SHARE", 1e9)
    rows = [{"prompt": f"Say {n}"} for n in range(8)]
    held_out = [{"prompt": f"Try {n}", "shop": "ab"[n % 2]} for n in range(30)]
    seen = {}

    def mark(prompts, completions, trainer_state):
        """Training makes every held-out problem better but one."""
        return [
            int(prompt[4:]) / 10 + len(text) / 100
            if prompt.startswith("Say")
            else (-1 if prompt == "Try 17" else 1) * (len(seen) > 0)
            for prompt, text in zip(prompts, completions, strict=True)
        ]

    def top(page):
        return page.locator(".group[open]").bounding_box()["y"]

    def watch(metrics):
        """The page on disk is of the step before."""
        if metrics["step"] == 1:
            seen["has_trained"] = True
        if metrics["step"] == 3:
            page = seen["page"] = visit("run/report.html")
            expect(page.locator(".status")).to_contain_text("Running: 2 of 5 steps")
            page.get_by_label("Problems").select_option(label="Lost: worse than before")
            assert page.locator("#problems td:first-child pre").all_inner_texts() == ["Try 17"]
            assert [row[:3] for row in cells(page, "breakdown")] == [
                ["b", "15", "1"],
                ["a", "15", "0"],
            ]

            page.get_by_role("spinbutton", name="Step").fill("2")
            page.get_by_label("Order").select_option(label="Lowest reward first")
            page.locator(".group summary").first.click()
            samples = [s for s in read_log(groupwise.Run("run"), "samples") if s["step"] == 2]
            lowest = min(samples, key=lambda sample: sample["reward"])["prompt"]
            assert page.locator(".group[open] > pre").inner_text() == lowest

            page.get_by_role("spinbutton", name="Step").fill("")
            page.get_by_label("Order").select_option(label="Latest first")
            page.get_by_label("Search groups").fill("say")
            page.locator(".group[open]").evaluate(
                "group => scrollBy(0, group.getBoundingClientRect().top - 2)"
            )
            seen["place"] = page.locator(".group[open]").get_attribute("id"), top(page)
        if metrics["step"] == 5:  # Sixteen newer groups now come before the open one.
            page = seen["page"]
            wait_a_minute(page)
            expect(page.locator(".status")).to_contain_text("Running: 4 of 5 steps")
            assert page.locator(".group[open]").get_attribute("id") == seen["place"][0]
            assert top(page) == pytest.approx(seen["place"][1], abs=1)
            expect(page.get_by_label("Search groups")).to_have_value("say")
            expect(page.get_by_label("Search groups")).to_be_focused()
            assert page.locator("#problems td:first-child pre").all_inner_texts() == ["Try 17"]

    options = {"steps": 5, "prompts_per_step": 8, "eval_every": 2, "callbacks": [watch]}
    run = train(data=rows, eval_data=held_out, rewards=[mark], **options)
    page = seen["page"]
    wait_a_minute(page)
    expect(page.locator(".status")).to_have_count(0)
    assert page.locator(".verdict").inner_text() == run.summary["verdict"]
    page.evaluate("window.isSamePage = true")
    wait_a_minute(page)
    page.wait_for_timeout(1200)
    assert page.evaluate("window.isSamePage")


@pytest.mark.slow
def test_from_what_is_wrong_to_the_replies(visit, cli):
    columns = {f"Q{n}": {"topic": "<b>sums" if n < 4 else "shapes"} for n in range(6)}
    for name, marks in (("run", "001111"), ("other", "011110")):
        logs = Logs(name)
        logs.evaluation(0, {f"Q{n}": ("old", int(n in (0, 2))) for n in range(6)}, columns)
        logs.step(1, {"P": [("a", 0)]})
        logs.evaluation(1, {f"Q{n}": (f"{name} {n}", int(marks[n])) for n in range(6)}, columns)

    def listed(page):
        return page.locator("#problems pre").all_inner_texts()

    cli("report", "run")
    page = visit("run/report.html")
    headline = "After step 1: wrong on 2 of 6 held-out problems. It gained 3 and lost 1."
    assert page.locator("#headline").inner_text() == headline
    assert cells(page, "breakdown") == [
        ["<b>sums", "4", "2", "1", "50%", "50%"],
        ["shapes", "2", "0", "0", "0%", "100%"],
    ]
    assert listed(page) == ["Q0", "old", "run 0", "Q1", "old", "run 1"]
    page.get_by_label("Problems").select_option("gained")
    page.get_by_role("button", name="shapes").click()
    assert listed(page)[::3] == ["Q4", "Q5"]
    page.get_by_label("Search replies").fill("RUN 5")
    assert listed(page)[::3] == ["Q5"]

    cli("report", "run", "other")
    page = visit("comparison.html")
    page.get_by_label("Problems").select_option("lost")
    assert page.locator("#problems th").all_inner_texts() == ["Problem", "run", "other"]
    assert listed(page) == ["Q5", "run 5", "other 5"]
    page.get_by_label("Compare").select_option(label="run, before and after")
    assert page.locator("#headline").inner_text() == headline

    Path("notebook.html").write_text(groupwise.Run("run")._repr_html_() * 2)
    frame = visit("notebook.html").frame_locator("iframe").last
    frame.get_by_role("link", name="What is still wrong").click()
    expect(frame.locator("#headline")).to_have_text(headline)


@pytest.mark.slow
def test_several_runs_compared(train, visit, cli):
    train(output="a/run", rewards=[digits])
    train(output="b/run", rewards=[digits], algorithm="dr_grpo", steps=6)
    train(output="other", rewards=[digits], eval_data=HELD_OUT[:5])
    Path("other/summary.json").unlink()
    assert cli("report", "a/run", "b/run", "other").out == "comparison.html\n"
    page = visit("comparison.html")
    assert page.locator("h1").all_inner_texts() == ["a/run", "b/run", "other"]
    assert page.get_by_text("This run has not finished").count() == 1
    assert page.locator("#curves figure").first.locator(".line").count() == 3
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator("#comparison tr").all()]
    assert ["algorithm", "null", '"dr_grpo"', "null"] in rows
    assert re.match(r"reward [-+]0\.\d+ \(95% interval", rows[2][2])
    assert rows[2][3] == "not measured in the same way"


def test_the_command_overwrites_only_reports(train, cli):
    train(steps=1, eval_data=None)
    Path("notes.html").write_text("mine")
    for argv, message in [
        (["run", "--output", "notes.html"], "is not a Groupwise report"),
        (["run", "--output", "notes.html/a.html"], "Cannot write notes.html/a.html"),
        (["nothing"], "is not a Groupwise run"),
        ([], "needs the folder of a run"),
    ]:
        status, _, error = cli("report", *argv)
        assert (status, message in error) == (2, True)
    assert Path("notes.html").read_text() == "mine"
    assert [cli("report", "run", "--output", "copy.html").status for _ in range(2)] == [0, 0]
    train(steps=1, output="early")
    Path("early/summary.json").unlink()
    Path("early/evaluations.jsonl").write_text(
        Path("early/evaluations.jsonl").read_text().splitlines(True)[0]
    )
    cli("report", "early")
    assert "has not been evaluated again" in Path("early/report.html").read_text()
    for log in Path("run").glob("*.json*"):  # As a run is in its first moments.
        if log.name != "run.json":
            log.unlink()
    assert cli("report", "run").status == 0


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=30))
def test_any_numbers_stay_inside_their_charts(values):
    (line,) = charts.curve("", [dict(enumerate(values, 1))], len(values)).lines
    assert all(-1e-9 <= c <= 1 + 1e-9 for point in line.points + line.raw for c in point)
    histogram = charts.histogram(values, values[:1])
    assert sum(early for early, _ in histogram.bars) * histogram.tallest == pytest.approx(1)


def test_the_moving_average_by_hand():
    assert charts.moving_average({1: 0, 2: 3, 5: 6, 6: 0}) == {1: 1.5, 2: 3, 5: 3, 6: 3}


def images_of(colour, row=None):
    """Return a sample's `images` with a file of that colour, whose name is markup."""
    Path(name := f"<b>{colour}.png").write_bytes(png(colour, (640, 320)))
    return [LoggedImage(read_image(os.path.abspath(name)), row)]


@pytest.mark.slow
def test_thumbnails(visit, cli):
    red, green, blue = images_of("red", "row 1"), images_of("green"), images_of("blue", "row 2")
    turns = [{"role": "tool", "content": green[0].image.tag}]
    logs, episode = Logs(), {"images": red + green, "messages": turns, "ending": "answer"}
    logs.step(
        1,
        {
            f"{red[0].image.tag} Total?": [("7", 1, episode), ("8", 0, {"images": red})],
            "Gone": [("7", 1, {"images": blue})],
        },
    )
    logs.evaluation(0, {"Held": ("8", 0)})
    held_out = json.loads((log := logs.path / "eval_samples.jsonl").read_text())
    log.write_text(json.dumps(held_out | {"images": red}) + "\n")
    os.remove(blue[0]["file"])
    keep_thumbnails(logs.path, [episode, {"images": blue}])
    os.remove(red[0]["file"])
    assert cli("report", "run").status == 0
    page = visit("run/report.html")

    def shown(selector):
        image = page.locator(selector)
        expect(image).to_be_visible()
        assert image.evaluate("i => [i.naturalWidth, i.naturalHeight]") == [320, 160]
        return colour_of(PIL.Image.open(io.BytesIO(image.screenshot())).crop((9, 9, 10, 10)))

    assert shown("#problems img") == "red"
    for number in (0, 1):
        page.click(f"#group-0-1-{number} summary")
    assert (shown("#group-0-1-0 > .pictures img"), shown("#group-0-1-0 .reply img")) == (
        "red",
        "green",
    )
    expect(page.locator("#group-0-1-0")).to_contain_text("Image 1: <b>red.png[image 1] Total?")
    expect(page.locator("#group-0-1-0")).to_contain_text("tool: [image 2]")
    expect(page.locator("#group-0-1-1 figure")).to_have_text(
        "Image 1: <b>blue.png (not in this page)"
    )


def test_a_page_holds_the_latest_thumbnails_that_fit(monkeypatch):
    logs, digests = Logs(), [f"{number:024x}" for number in range(6)]
    (logs.path / "thumbnails").mkdir()
    for step, digest in enumerate([*digests, "../../secret"], 1):
        (logs.path / f"thumbnails/{digest}.webp").write_bytes(bytes(30_000))
        image = {"digest": digest, "file": None, "row": "row 1"}
        logs.step(step, {"Q": [("7", 1, {"images": [image]})]})
    monkeypatch.setattr("groupwise.runs.report.BUDGET", 4 * 100_000)
    write_report([RunFolder(logs.path)], logs.path / "report.html")
    assert page_data()["thumbnails"].keys() == set(digests[-2:])
