"""A diagnosis as one HTML page."""

import base64
import io
from html import escape
from pathlib import Path

from recall_rl.runs.files.folder import write_text
from recall_rl.runs.files.progress import MEAN_LENGTH, Rows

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


def write_page(path: Path, title: str, body: list[str], rows: Rows, random: float | None) -> None:
    """`body` is HTML. The curves follow it, with `random` as a random policy's level."""
    parts = [_HEAD, tag("title", title), *body]
    if rows:
        from recall_rl.runs.results.curves import run_figure  # only now, as Matplotlib is slow to load

        run_figure(rows, "", random, _CURVES).savefig(picture := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        parts += [tag("h2", "Curves"), f'<img alt="The learning curves" src="{source}">']
    write_text(path, "\n".join([*parts, "</html>\n"]))


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
