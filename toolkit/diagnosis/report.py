"""What a diagnosis says: as text, as plain data and as a page."""

import base64
import dataclasses
import io
import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from recall_rl.runs.console.output import number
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


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. Programs should go by `code`; the wording may change."""

    code: str
    message: str
    evidence: dict[str, Any]
    advice: str

    def lines(self) -> list[str]:
        return [f"[{self.code}] {self.message}", f"    Try: {self.advice}"]


@dataclass(frozen=True)
class MemoryUse:
    """`uses_memory` is None where it could not be told. `steps_back` is a rough figure."""

    uses_memory: bool | None
    message: str
    steps_back: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` returns. Print it to read it.

    :param findings: The likeliest causes first. A healthy run has none.
    :param notes: What may be worth knowing but is no fault, and what could not be checked.
    :param scores: The mean of `measure` for "random", "deterministic" and "sampled" play.
    :param measure: "mean_return", or "reward_per_step" where episodes never end.
    :param is_conclusive: False if too few episodes were played to compare the agent with a random policy.
    """

    run: str
    env: str
    steps: int
    findings: list[Finding]
    memory: MemoryUse
    notes: list[str]
    measure: str
    scores: dict[str, float]
    is_conclusive: bool
    _rows: Rows = field(default_factory=list, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """As `recall diagnose --json` prints it."""
        fields = dataclasses.asdict(dataclasses.replace(self, _rows=[]))
        return {name: value for name, value in fields.items() if not name.startswith("_")}

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One page with the findings and the curves, which needs no other file."""
        check_page_name(Path(path))
        parts = [_HEAD, _tag("title", f"Diagnosis of {self.run}"), _tag("h1", self.run)]
        parts += [_tag("p", f"{self.steps:,} steps on {self.env}. {self._scores_line()}.")]
        parts += [_tag("h2", "Findings"), *(_tag("p", line) for line in self._verdict())]
        for finding in self.findings:
            texts = _tag("h3", finding.code), _tag("p", finding.message), _tag("p", f"Try: {finding.advice}")
            parts += ["<section>", *texts, "</section>"]
        parts += [_tag("h2", "Memory"), _tag("p", self.memory.message)]
        parts += [_tag("h2", "Notes")] * bool(self.notes) + [_tag("p", note) for note in self.notes]
        if self._rows:
            from recall_rl.runs.results.curves import run_figure  # only now, as Matplotlib is slow to load

            run_figure(self._rows, "", self.scores.get("random"), _CURVES).savefig(
                picture := io.BytesIO(), format="png"
            )
            source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
            parts += [_tag("h2", "Curves"), f'<img alt="The learning curves" src="{source}">']
        write_text(Path(path), "\n".join([*parts, "</html>\n"]))

    def lines(self) -> list[str]:
        """As `recall diagnose` prints it."""
        lines = [f"{self.run}: {self.steps:,} steps on {self.env}", self._scores_line()]
        lines += [f"Memory: {self.memory.message}", *(f"Note: {note}" for note in self.notes), ""]
        return lines + [line for finding in self.findings for line in finding.lines()] + self._verdict()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def _verdict(self) -> list[str]:
        if not self.is_conclusive:
            return ["Inconclusive: too few episodes were played to tell whether the agent is better than random."]
        return [] if self.findings else ["No findings."]

    def _scores_line(self) -> str:
        scores = ", ".join(f"{name} {number(value)}" for name, value in self.scores.items())
        return f"{self.measure.replace('_', ' ').capitalize()}: {scores or 'not measured'}"


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The page's name must end in .html, not {path}")


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
