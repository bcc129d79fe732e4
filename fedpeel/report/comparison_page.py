"""The report and the tables of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpeel.errors import RunError
from fedpeel.report import comparison_figures, standings, views
from fedpeel.report.display import Display
from fedpeel.report.findings import baseline_advice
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


def write_comparison(
    folder: Path,
    entries: Sequence[Entry],
    target: float | None = None,
    best_round: bool = False,
    warnings: Sequence[str] = (),
) -> Written:
    first = entries[0].run
    candidates = standings.group(
        entries, views.metric_of(first), str(first.settings.get("stage", "post"))
    )
    board = Leaderboard(standings.choose(candidates), target, best_round)
    main, choices = [board.scores(), board.costs()], choices_table(candidates, board.standings)
    several = len(board.conditions) > 1
    pictures = [
        picture
        for number, rivals in enumerate(board.conditions.values(), start=1)
        for picture in comparison_figures.pictures(rivals, f"-{number}" * several)
    ]
    findings = [_verdict(board, condition) for condition in board.conditions]
    if len({(each.condition, each.method) for each in board.standings}) < len(board.standings):
        findings.append(
            "There is no validation split, so every setting is listed and none is chosen. Picking "
            "one by these test scores would flatter it: set data.validation."
        )
    findings += filter(None, [baseline_advice(entry.run for entry in entries)])
    data = listed(dict.fromkeys(views.name_of(entry.run, "data") for entry in entries))
    page = Page(
        title=f"{counted(len({entry.method for entry in entries}), 'method')} on {data}",
        subtitle=f"{counted(len(entries), 'run')}, each in a folder of its own",
        findings=findings,
        warnings=[*warnings, *first.summary["notes"]],
        sections=[*main, *[choices] * bool(choices.rows), *pictures, board.other_scores()],
    )
    report, records = page.write(folder), board.records
    try:
        write_whole(folder / "table.md", "\n".join(map(Table.markdown, main)).encode())
        write_whole(folder / "table.tex", "\n".join(map(Table.latex, main)).encode())
        write_whole(folder / "table.csv", tables.encode(records[0], records, header=True))
    except OSError as error:
        raise RunError(f"Could not write the tables in {folder}: {error.strerror}.") from None
    return Written(report, main, findings)


def _verdict(board: Leaderboard, condition: str) -> str:
    rivals = board.conditions[condition]
    stage = rivals[0].stage
    leader = board.leader(condition, stage)
    noise = {each.label: within_noise(each, leader, stage) for each in rivals if each is not leader}
    sentence = (
        f"{f'With {condition}, the' if condition else 'The'} highest {stage} {leader.metric} is "
        f"that of {leader.label}: {spread(leader.scores(stage))}%."
    )
    if close := [label for label in noise if noise[label]]:
        return f"{sentence} Within the seeds' noise of it: {listed(close)}."
    if None in noise.values():
        return f"{sentence} Telling that from noise takes several seeds: seed=0,1,2."
    return sentence + " Every other method is lower by more than the seeds' noise." * bool(noise)
