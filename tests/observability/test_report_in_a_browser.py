import shutil
import time

import pytest

from slime.core.errors import RunError
from slime.memory.snapshot import Violation
from slime.report.live import LiveReport
from tests.observability.browser import Browser
from tests.observability.folders import HOSTILE, SPELT_OUT, Writer, remade


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Hostile text is wherever a model or a plugin can put any."""
    run = Writer(tmp_path_factory.mktemp("run"), nodes=2, gpus=2)
    run.folder.write("config.json", {"custom": HOSTILE})
    with pytest.raises(RunError), LiveReport(run.path):
        for index in range(10):
            run.round(index, reward=index / 10)
        run.folder.log_metrics({"eval/<img src=x>\"'\u202e": 1, "eval/step": 9})
        run.keep_samples(0, "unbroken" * 500)
        run.keep_samples(9, HOSTILE)
        run.judge(9, Violation("leak", "trainer-0", "train", HOSTILE))
        raise RunError(f"A plugin failed: {HOSTILE}")
    return run.path / "report.html"


def test_hostile_text_stays_text_and_nothing_is_fetched(browser, page):
    browser.open(page)
    for selector in ".prompt", ".response", ".label", ".violation p", "#flags dd":
        assert browser.texts(selector)[0] == SPELT_OUT
    assert browser.texts("#error") == [f"A plugin failed: {SPELT_OUT}"]
    browser.hover("[aria-label^=Evaluation]", 0.5)
    assert browser.texts(".tip span") == ["<img src=x>\"'\\u202e"]
    assert browser.evaluate("[document.images.length, document.scripts.length, 'planted' in window]") == [0, 1, False]
    assert browser.requests() == [page.as_uri()]
    assert not browser.complaints()


def test_the_policy_would_stop_text_that_was_not_escaped(browser, page, tmp_path):
    planted = tmp_path / "planted.html"
    planted.write_text(page.read_text().replace("<main>", "<main>" + HOSTILE.partition("\x1b")[0]))
    browser.open(planted)
    assert browser.evaluate("[document.images.length, 'planted' in window]") == [1, False]
    assert [event.get("blockedReason") for event in browser.events("Network.loadingFailed")] == ["csp"]


def test_a_value_shows_under_the_pointer_and_by_the_keys(browser, page):
    browser.open(page)
    browser.hover("[aria-label^=Reward]", 0.35)
    assert browser.texts(".tip b") == ["round 3", "0.300"]
    browser.evaluate("document.querySelector('.plot').focus()")
    browser.call("Input.dispatchKeyEvent", type="keyDown", key="ArrowRight")
    assert browser.texts(".tip b") == ["round 4", "0.400"]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 340)])
def test_it_fits_the_window_and_follows_its_colours(scheme, width, browser, page):
    browser.open(page, width, scheme)
    browser.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert browser.evaluate("document.documentElement.scrollWidth") == width
    ink, paper = browser.evaluate(
        "['color', 'backgroundColor'].map(name => +getComputedStyle(document.body)[name].match(/\\d+/))"
    )
    assert (paper - ink if scheme == "light" else ink - paper) > 180


def test_the_page_of_a_killed_run_turns_silent_by_itself(browser, tmp_path):
    Writer(tmp_path).folder.write("status.json", {"started": 0, "updated": time.time()})
    remade(tmp_path)
    browser.open(tmp_path / "report.html")
    assert browser.texts("#state") == ["Running"]
    later = browser.call("Page.addScriptToEvaluateOnNewDocument", source=f"Date.now = () => {time.time() + 3600}e3")
    browser.open(tmp_path / "report.html")
    browser.call("Page.removeScriptToEvaluateOnNewDocument", **later)
    assert browser.texts("#state") == ["No sign of life"]
