"""A diagnosis as one HTML page."""

import base64
import io
from html import escape
from pathlib import Path

from recall_rl.diagnosis.report import Diagnosis, check_page_name, scores_line, verdict_lines
from recall_rl.runs.files.folder import write_text
from recall_rl.runs.files.progress import MEAN_LENGTH, Rows
from recall_rl.runs.results.curves import run_figure

_CURVES = MEAN_LENGTH, "train/entropy_loss", "train/std", "train/explained_variance", "train/critic_loss"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
section { border-left: 4px solid #c2410c; padding-left: 1rem }
img { width: 100% }
</style>"""


def write_page(diagnosis: Diagnosis, rows: Rows, path: Path) -> None:
    check_page_name(path)
    parts = [_HEAD, _tag("title", f"Diagnosis of {diagnosis.run}"), _tag("h1", diagnosis.run)]
    parts += [_tag("p", f"{diagnosis.steps:,} steps on {diagnosis.env}. {scores_line(diagnosis)}.")]
    parts += [_tag("h2", "Findings")] + [_tag("p", line) for line in verdict_lines(diagnosis)]
    for finding in diagnosis.findings:
        texts = _tag("h3", finding.code), _tag("p", finding.message), _tag("p", f"Try: {finding.advice}")
        parts += ["<section>", *texts, "</section>"]
    parts += [_tag("h2", "Memory"), _tag("p", diagnosis.memory.message)]
    parts += [_tag("h2", "Notes")] * bool(diagnosis.notes) + [_tag("p", note) for note in diagnosis.notes]
    if rows:
        random = diagnosis.scores.get("random")
        run_figure(rows, "", random, _CURVES).savefig(picture := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        parts += [_tag("h2", "Curves"), f'<img alt="The learning curves" src="{source}">']
    write_text(path, "\n".join([*parts, "</html>\n"]))


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
