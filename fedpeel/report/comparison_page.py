"""The report and the tables of a comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpeel.errors import InputError, RunError
from fedpeel.metrics import Metric
from fedpeel.report import comparison_figures, paper_tables, standings, views
from fedpeel.report.display import Display
from fedpeel.report.findings import baseline_advice
from fedpeel.report.joining import Joining
from fedpeel.report.leaderboard import Leaderboard, choices_table, spread
from fedpeel.report.page import Page
from fedpeel.report.standings import Entry, within_noise
from fedpeel.report.table import Table
from fedpeel.runs import tables
from fedpeel.runs.files import write_whole
from fedpeel.text import counted, listed


@dataclass(frozen=True)
class Written:
    report: Path
    tables: list[Table]
    findings: list[str]

    def show(self, display: Display) -> None:
        for table in self.tables:
            display.say(f"\n{table.plain()}\n{table.caption}")
        display.conclude(self.findings, self.report)


def check_target(target: float | None, metric: Metric) -> None:
    if target is not None and metric.is_share and target > 1:
        raise InputError(f"`target={target:g}` is not possible: {metric} is a share of at most 1.")


def write_comparison(
    folder: Path,
    entries: Sequence[Entry],
    target: float | None = None,
    best_round: bool = False,
    warnings: Sequence[str] = (),
    across: str | None = None,
) -> Written:
    first, runs = entries[0].run, [entry.run for entry in entries]
    check_target(target, views.metric_of(first))
    entries = standings.set_across(entries, across) if across else entries
    candidates = standings.group(
        entries, views.metric_of(first), str(first.settings.get("stage", "post"))
    )
    board = Leaderboard(standings.choose(candidates), target, best_round)
    domains = map(paper_tables.by_domain, board.conditions.values())
    every = [paper_tables.by_setting(board, bool(across)), board.scores(), *domains, board.costs()]
    joinings = list(filter(None, map(Joining.of, board.conditions.values())))
    every += [each.summary() for each in joinings]
    main, choices = list(filter(None, every)), choices_table(candidates, board.standings)
    several = len(board.conditions) > 1
    pictures = [
        picture
        for number, rivals in enumerate(board.conditions.values(), start=1)
        for picture in comparison_figures.pictures(rivals, f"-{number}" * several)
    ]
    findings = [_verdict(board, condition) for condition in board.conditions]
    findings += [each.finding() for each in joinings]
    if len({(each.condition, each.method) for each in board.standings}) < len(board.standings):
        findings.append(
            "There is no validation split, so every setting is listed and none is chosen. Picking "
            "one by these test scores would flatter it: set data.validation."
        )
    findings += filter(None, [*_caveats(board), baseline_advice(runs)])
    data = listed(dict.fromkeys(views.name_of(entry.run, "data") for entry in entries))
    sites = [each.by_site() for each in joinings]
    page = Page(
        title=f"{counted(len({entry.method for entry in entries}), 'method')} on {data}",
        subtitle=f"{counted(len(runs), 'run')}, each in a folder of its own",
        findings=findings,
        warnings=[*warnings, *first.summary["notes"]],
        sections=[*main, *sites, *[choices] * bool(choices.rows), *pictures, board.other_scores()],
    )
    report, records = page.write(folder), board.records
    try:
        write_whole(folder / "table.md", "\n".join(map(Table.markdown, main + sites)).encode())
        write_whole(folder / "table.tex", "\n".join(map(Table.latex, main + sites)).encode())
        write_whole(folder / "table.csv", tables.encode(records[0], records, header=True))
    except OSError as error:
        raise RunError(f"Could not write the tables in {folder}: {error.strerror}.") from None
    return Written(report, main, findings)


def _caveats(board: Leaderboard) -> Iterator[str]:
    beaten, warming, partial = [], [], []
    for each, record in zip(board.in_order(), board.records, strict=True):
        name = f"{each.condition} {each.label}".strip()
        score, baseline = record[f"{each.stage}_mean"], record["largest_class_mean"]
        if None not in (score, baseline) and score <= baseline + 1e-9:
            beaten.append(name)
        if any(views.warm_up(run) == run.summary["rounds"] for run in each.runs):
            warming.append(name)
        covered = ((views.coverage(run)[each.stage].tail(1), run) for run in each.runs)
        if any((0 < last.sum() < views.tested_clients(run)) for last, run in covered):
            partial.append(name)
    for names, caveat in (
        (beaten, "No better than answering with each client's largest class"),
        (warming, "Still in the rule's warm-up, and so the same as FedAvg"),
        (partial, "Scored on only some of the clients"),
    ):
        yield f"{caveat}: {listed(names)}." * bool(names)


def _verdict(board: Leaderboard, condition: str) -> str:
    rivals = board.conditions[condition]
    stage, metric = rivals[0].stage, board.metric
    leader = board.leader(condition, stage)
    noise = {each.label: within_noise(each, leader, stage) for each in rivals if each is not leader}
    sentence = (
        f"{f'With {condition}, the' if condition else 'The'} {metric.best} {stage} {metric} is "
        f"that of {leader.label}: {spread(leader.scores(stage), metric)}{'%' * metric.is_share}."
    )
    if close := [label for label in noise if noise[label]]:
        return f"{sentence} Within the seeds' noise of it: {listed(close)}."
    if None in noise.values():
        return f"{sentence} Telling that from noise takes several seeds: seed=0,1,2."
    return sentence + " Every other method is worse by more than the seeds' noise." * bool(noise)
