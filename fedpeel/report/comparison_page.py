"""The report and the tables of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpeel.errors import InputError, RunError
from fedpeel.metrics import Metric
from fedpeel.report import (
    comparison_figures,
    latex,
    paper_tables,
    spending,
    standings,
    views,
    winner,
)
from fedpeel.report.comparison_charts import comparison_charts
from fedpeel.report.display import Display
from fedpeel.report.findings import baseline_advice
from fedpeel.report.joining import Joining
from fedpeel.report.leaderboard import Leaderboard, choices_table, spread
from fedpeel.report.opening import Answer, Summary
from fedpeel.report.page import Fold, Opening, Page
from fedpeel.report.plots import Picture
from fedpeel.report.published import Published, beside_published
from fedpeel.report.standings import Entry, Standing, within_noise
from fedpeel.report.table import Table
from fedpeel.runs import tables
from fedpeel.runs.files import write_whole
from fedpeel.runs.reader import Run
from fedpeel.text import STAGE_LEGEND, counted, listed


@dataclass(frozen=True)
class Written:
    """A comparison's report, and the parts of it that the terminal shows too."""

    report: Path
    tables: list[Table]
    answers: list[Answer]
    cautions: list[str]

    def show(self, display: Display) -> None:
        display.answer(self.answers)
        for table in self.tables:
            display.say(f"\n{table.plain()}\n{table.caption}")
        display.say(f"\n{STAGE_LEGEND}", "dim")
        display.conclude(Summary(cautions=self.cautions), self.report)


def check_target(target: float | None, metric: Metric) -> None:
    if target is not None and metric.is_share and target > 1:
        raise InputError(
            f"`target={target:g}` is not possible: {metric} is a share of at most 1. "
            "Write 80% as target=0.8.",
            code="comparison.bad-target",
        )


def write_comparison(
    folder: Path,
    entries: Sequence[Entry],
    target: float | None = None,
    best_round: bool = False,
    warnings: Sequence[str] = (),
    across: str | None = None,
    published: Sequence[Published] = (),
) -> Written:
    """Write report.html, its figures, table.md, table.tex and table.csv in the folder."""
    runs = [entry.run for entry in entries]
    metric, stage = views.metric_of(runs[0]), str(runs[0].settings.get("stage", "post"))
    check_target(target, metric)
    if across:
        entries = standings.set_across(entries, across)
    candidates = standings.group(entries, metric, stage)
    board = Leaderboard(standings.choose(candidates), target, best_round)
    joinings = list(filter(None, map(Joining.of, board.conditions.values())))

    main = _main_tables(board, joinings, bool(across))
    papers = list(beside_published(board.conditions, published))
    sites = [each.by_site() for each in joinings]
    openings = [_opening(rivals, joinings) for rivals in board.conditions.values()]
    cautions = _cautions(board, runs)
    data = listed(dict.fromkeys(views.name_of(entry.run, "data") for entry in entries))
    page = Page(
        title=f"{counted(len({entry.method for entry in entries}), 'method')} on {data}",
        subtitle=f"{counted(len(runs), 'run')}, each in a folder of its own",
        failures=warnings,
        openings=openings,
        cautions=[*cautions, *_notes(entries)],
        sections=list(filter(None, [main[0], *papers, comparison_charts(board.conditions)])),
        folds=[
            Fold("The findings in full", _findings(board, joinings)),
            Fold("More tables", [*main[1:], *sites, *_other_tables(board, candidates)]),
            Fold("Figures", _figures(board)),
        ],
    )
    report = page.write(folder)
    _write_tables(folder, main + papers + sites, board.records)
    answers = [at for each in openings for at in each.answers]
    return Written(report, main + papers, answers, cautions)


def _opening(rivals: list[Standing], joinings: list[Joining]) -> Opening:
    answers = [winner.who_won(rivals)]
    for each in joinings:
        if each.alone.condition == rivals[0].condition and (sentence := each.answer()):
            answers.append(Answer("Did joining pay for each site?", sentence))
    return Opening(answers, winner.ranking(rivals))


def _other_tables(board: Leaderboard, candidates: list[Standing]) -> list[Table]:
    choices = choices_table(candidates, board.standings)
    return [choices, board.other_scores()] if choices.rows else [board.other_scores()]


def _figures(board: Leaderboard) -> list[Picture]:
    figures = []
    for number, rivals in enumerate(board.conditions.values(), start=1):
        suffix = f"-{number}" if len(board.conditions) > 1 else ""
        figures += comparison_figures.pictures(rivals, suffix)
    return figures


def _notes(entries: Sequence[Entry]) -> list[str]:
    """Return every run's notes. One that not all runs have begins with those that have it."""
    having: dict[str, list[Entry]] = {}
    for entry in entries:
        for note in dict.fromkeys(entry.run.summary["notes"]):
            having.setdefault(note, []).append(entry)
    notes = []
    for note, own in having.items():
        labels = (" ".join(filter(None, (at.condition, at.method, at.settings))) for at in own)
        is_common = len(own) == len(entries)
        notes.append(note if is_common else f"{listed(dict.fromkeys(labels), 4)}: {note}")
    return notes


def _main_tables(board: Leaderboard, joinings: list[Joining], across: bool) -> list[Table]:
    domains = map(paper_tables.by_domain, board.conditions.values())
    every = [paper_tables.by_setting(board, across), board.scores(), *domains, board.costs()]
    return [*filter(None, every), *(each.summary() for each in joinings)]


def _write_tables(folder: Path, shown: list[Table], records: list[dict[str, Any]]) -> None:
    try:
        write_whole(folder / "table.md", "\n".join(map(Table.markdown, shown)).encode())
        latex.write(folder, shown)
        write_whole(folder / "table.csv", tables.encode(records[0], records, header=True))
    except OSError as error:
        raise RunError(
            f"Could not write the tables in {folder}: {error.strerror}. "
            "The runs are intact, and `fedpeel report` writes the tables again.",
            code="report.unwritable",
        ) from None


def _findings(board: Leaderboard, joinings: list[Joining]) -> list[str]:
    findings = [_verdict(board, condition) for condition in board.conditions]
    return list(filter(None, [*findings, *(each.finding() for each in joinings)]))


def _cautions(board: Leaderboard, runs: list[Run]) -> list[str]:
    cautions = []
    if not all(map(standings.are_chosen, board.conditions.values())):
        cautions.append(
            "There is no validation split, so every setting is listed and none is chosen. Picking "
            "one by these test scores would overestimate it. To have one chosen, set "
            "data.validation."
        )
    cautions += _caveats(board)
    cautions += spending.totals(runs)
    if advice := baseline_advice(runs):
        cautions.append(advice)
    return cautions


def _caveats(board: Leaderboard) -> list[str]:
    """Return a sentence for each reason why some rows should not be taken at face value."""
    beaten, warming, partial = [], [], []
    for each, record in zip(board.in_order(), board.records, strict=True):
        name = f"{each.condition} {each.label}".strip()
        score, baseline = record[f"{each.stage}_mean"], record["largest_class_mean"]
        if None not in (score, baseline) and score <= baseline + 1e-9:
            beaten.append(name)
        if any(views.warm_up(run) == run.summary["rounds"] for run in each.runs):
            warming.append(name)
        if any(_scored_only_some(run, each.stage) for run in each.runs):
            partial.append(name)
    caveats = {
        "These methods are no better than always predicting each client's largest class": beaten,
        "These methods ended during their warm-up, so their results are FedAvg's": warming,
        "These methods were scored on only some of the clients": partial,
    }
    return [f"{caveat}: {listed(names)}." for caveat, names in caveats.items() if names]


def _scored_only_some(run: Run, stage: str) -> bool:
    return bool(0 < views.coverage(run)[stage].tail(1).sum() < views.tested_clients(run))


def _verdict(board: Leaderboard, condition: str) -> str:
    """Name the best method under a condition, and say whether its lead is more than noise."""
    rivals = board.conditions[condition]
    stage, metric = rivals[0].stage, board.metric
    leader = board.leader(condition, stage)
    if leader is None:
        return ""
    score = spread(leader.scores(stage), metric) + ("%" if metric.is_share else "")
    opening = f"With {condition}, the" if condition else "The"
    sentence = f"{opening} {metric.best} {stage} {metric} is that of {leader.label}: {score}."
    noise = {each.label: within_noise(each, leader, stage) for each in rivals if each is not leader}
    if not noise:
        return sentence
    if close := [label for label in noise if noise[label]]:
        return f"{sentence} Its lead over {listed(close)} is within the noise between seeds."
    if None in noise.values():
        return f"{sentence} To tell its lead from noise, run several seeds: seed=0,1,2."
    return f"{sentence} Its lead over every other method is beyond the noise between seeds."
