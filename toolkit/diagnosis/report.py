"""What a diagnosis says."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recall_rl.diagnosis.page import tag, write_page
from recall_rl.runs.files.progress import Rows
from recall_rl.runs.reports import number


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. Programs should go by `code`; the wording may change."""

    code: str
    message: str
    evidence: dict[str, Any]
    advice: str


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
        body = [tag("h1", self.run), tag("p", f"{self.steps:,} steps on {self.env}. {scores_line(self)}.")]
        body += [tag("h2", "Findings")] + [tag("p", line) for line in verdict_lines(self)]
        for finding in self.findings:
            texts = tag("h3", finding.code), tag("p", finding.message), tag("p", f"Try: {finding.advice}")
            body += ["<section>", *texts, "</section>"]
        body += [tag("h2", "Memory"), tag("p", self.memory.message)]
        body += [tag("h2", "Notes")] * bool(self.notes) + [tag("p", note) for note in self.notes]
        write_page(Path(path), f"Diagnosis of {self.run}", body, self._rows, self.scores.get("random"))

    def __str__(self) -> str:
        return "\n".join(report_lines(self))


def report_lines(diagnosis: Diagnosis) -> list[str]:
    lines = [f"{diagnosis.run}: {diagnosis.steps:,} steps on {diagnosis.env}", scores_line(diagnosis)]
    lines += [f"Memory: {diagnosis.memory.message}", *(f"Note: {note}" for note in diagnosis.notes), ""]
    return lines + finding_lines(diagnosis.findings) + verdict_lines(diagnosis)


def verdict_lines(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.is_conclusive:
        return ["Inconclusive: too few episodes were played to tell whether the agent is better than random."]
    return [] if diagnosis.findings else ["No findings."]


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The page's name must end in .html, not {path}")


def scores_line(diagnosis: Diagnosis) -> str:
    scores = ", ".join(f"{name} {number(value)}" for name, value in diagnosis.scores.items())
    return f"{diagnosis.measure.replace('_', ' ').capitalize()}: {scores or 'not measured'}"


def finding_lines(findings: list[Finding]) -> list[str]:
    return [line for one in findings for line in (f"[{one.code}] {one.message}", f"    Try: {one.advice}")]
