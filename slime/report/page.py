"""Renders report.html. Each value in it is escaped, and the page's policy allows only its own style and script."""

import base64
import hashlib
import json
import time
from pathlib import Path

import jinja2
from markupsafe import Markup

from slime import __version__
from slime.observability.plain_text import printable, without_middle
from slime.observability.samples import GAP
from slime.report import wording
from slime.report.charts import SIZE
from slime.report.curves import CURVES, learning_panels
from slime.report.headlines import headlines_of
from slime.report.memory_use import OWNERS, gib, memory_uses
from slime.report.overview import FAULT_METRICS, SILENT_SECONDS, overview_of
from slime.report.run_record import RunRecord
from slime.report.timing import TIME_METRICS, timing_of

REPORT = "report.html"
_ASSETS = Path(__file__).with_name("assets")
_MOST_VIOLATIONS = 30
_FLAG_CHARACTERS = 300


class Page:
    def __init__(self, folder: Path) -> None:
        self.run = RunRecord(folder, [*(curve.key for curve in CURVES), *TIME_METRICS, *FAULT_METRICS])
        self._template = _environment().get_template("page.html")

    def render(self) -> str:
        """Return the page's HTML, as of the last `run.read_on()`."""
        run = self.run
        timing, uses = timing_of(run), memory_uses(run)
        violations = sorted(
            run.memory.violations.values(), key=lambda item: (not item.is_current, not item.latest.fatal)
        )
        return self._template.render(
            name=run.folder.resolve().name,
            run=run,
            overview=overview_of(run),
            headlines=headlines_of(run, timing, uses),
            panels=learning_panels(run),
            timing=timing,
            uses=uses,
            violations=violations[:_MOST_VIOLATIONS],
            flags={
                name: without_middle(value if isinstance(value, str) else json.dumps(value), _FLAG_CHARACTERS)
                for name, value in sorted(run.config.items())
                if value is not None
            },
            written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    policy = (
        f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(style=Markup(style), script=Markup(script), policy=policy, version=__version__)
    environment.globals.update(wording=wording, SIZE=SIZE, OWNERS=OWNERS, SILENT_SECONDS=SILENT_SECONDS, GAP=GAP)
    environment.filters.update(gib=gib, duration=wording.duration, percent=lambda share: f"{100 * share:.2f}%")
    return environment


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
