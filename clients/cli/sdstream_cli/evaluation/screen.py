"""What `evaluate` prints."""

from rich.console import RenderableType

from sdstream_cli.screens import (
    ABSENT,
    Report,
    class_table,
    count,
    counted,
    figure,
    heading,
    percent,
    period_table,
    score_table,
    size,
    span,
    table,
    threshold_table,
)

COMPARED = {"average_precision": "average precision", "roc_auc": "ROC AUC", "log_loss": "log loss"}


def parts(
    reports: list[Report], about: Report, name: str, rows_read: int, by: str | None
) -> list[RenderableType | None]:
    first = reports[0]
    shape = [counted(first["rows"], "row"), counted(about["features"], "feature")]
    shape.append(counted(len(first["per_class"]), "class"))
    if about["warm_up_rows"]:
        shape[0] += f" after a warm-up of {about['warm_up_rows']:,}"
    costs = [
        ["rows a second", *(count(rows_read / report["seconds"]) for report in reports)],
        ["memory", *(size(report["memory_bytes"]) for report in reports)],
    ]
    shown: list[RenderableType | None] = [
        heading(f"{name}: {', '.join(shape)}"),
        score_table({report["kind"]: report for report in reports}, costs),
    ]
    for report in reports:
        shown += [heading(report["kind"]) if reports[1:] else None, class_table(report)]
        shown += [threshold_table(report), period_table(report, by) if by else None]
        shown += [_budget_table(report["budget"])] if "budget" in report else []
        shown += [_against_table(report["against"], report["kind"])] if "against" in report else []
    return shown


def _budget_table(budget: Report) -> RenderableType:
    lines = [
        [line.get("entity", "rows")]
        + [count(line[key]) for key in ("flagged", "caught", "positives")]
        + [percent(line["precision"]), percent(line["recall"])]
        for line in (budget, *budget["by_entity"])
    ]
    title = f"riskiest {budget['most']:,} in {span(budget['seconds'])}"
    return table([title, "flagged", "caught", "positives", "precision", "recall"], lines)


def _against_table(against: Report, kind: str) -> RenderableType:
    lines = []
    for key, title in COMPARED.items():
        line = against[key]
        cells = [title, figure(line["model"]), figure(line["against"]), ABSENT, ABSENT, ABSENT]
        if line["difference"] is not None:
            low, high = line["low"], line["high"]
            is_better = (low > 0) != (key == "log_loss")
            better = "neither" if low <= 0 <= high else kind if is_better else against["column"]
            cells[3:] = f"{line['difference']:+.4f}", f"{low:+.4f} to {high:+.4f}", better
        lines.append(cells)
    header = [f"on the same {counted(against['rows'], 'row')}", kind, against["column"]]
    return table([*header, "difference", "95% interval", "better"], lines, left=(0, 5))
