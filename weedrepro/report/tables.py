"""Build a run's tables for display, and save them as CSV, Markdown and LaTeX."""

import html
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import pandas as pd

from weedrepro.analysis.average_precision import select_classes_for_mean
from weedrepro.analysis.claims import evaluate_claims
from weedrepro.analysis.comparisons import METRICS, NOT_TESTABLE, totals
from weedrepro.dataset.audit import MIN_TEST_BOX_COUNT
from weedrepro.dataset.reading import normalize_class_name
from weedrepro.report import escape_markdown, render_text
from weedrepro.report.run_data import (
    RunData,
    build_run_design,
    find_rare_classes,
    matches_paper_experiment,
    select_planned_comparisons,
)
from weedrepro.utils.io import PUBLISHED_SCORES_PATH, concat_tables, read_csv, write_csv

SCORE_TABLE_NAMES = {"ap50_95": "table1_map50_95", "ap50": "table2_map50"}
SCORE_TABLE_TITLES = {"ap50_95": "Table 1. AP@50:95", "ap50": "Table 2. AP@50"}
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "†": r"\dag{}",
}


def _escape_latex(text: str) -> str:
    return re.sub(r"[\\~^±†<>|\[*&%$#_{}]", lambda match: LATEX_ESCAPES.get(match[0], "\\" + match[0]), text)


def _escape_html_cell(text: str) -> str:
    """Escape `text` for HTML, and keep a mean and its standard deviation on one line."""
    return html.escape(text).replace(" ± ", "&nbsp;±&nbsp;")


def format_markdown_table(rows: list[list[str]], alignment: str = "---") -> str:
    """Return the escaped `rows`, header first, as Markdown. `alignment` applies to all columns but the first."""
    header, *body = rows
    separator = ["---"] + [alignment] * (len(header) - 1)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *body))


def format_interval(low: float, high: float) -> str:
    """Return "`low` to `high`", with two decimals where one would hide the sign of a bound."""
    if pd.isna(low):
        return NOT_TESTABLE
    return " to ".join(f"{bound:+.2f}" if abs(bound) < 0.05 else f"{bound:+z.1f}" for bound in (low, high))


@dataclass(frozen=True)
class ScoreTable:
    """The paper's Table 1 or 2: a row per class and a column per arm, with the best score of each row in bold."""

    caption: str
    numbers: pd.DataFrame  # class, arm, mean, sd, n
    labels: Mapping[str, str]
    decimals: int = 1
    rare_classes: Collection[str] = ()  # have too few test boxes to rank the arms, so nothing in their rows is bold

    def _format_score(self, mean: float, std: float, count: int) -> str:
        """Return "`mean` ± `std`", with `count` if this score has fewer replications than others."""
        text = f"{mean:.{self.decimals}f}"
        if count > 1:
            text += f" ± {std:.{self.decimals}f}"
        if count < self.numbers.n.max():
            text += f" (n = {count})"
        return text

    def _format_rows(self, escape: Callable[[str], str], bold_format: str) -> list[list[str]]:
        """Return the cells of each row, header first, passed through `escape`. `bold_format` contains `%s`."""
        rows = [[escape(text) for text in ("Class", *self.labels.values())]]
        for class_name, class_rows in self.numbers.groupby("class", sort=False):
            is_rare = class_name in self.rare_classes
            best_mean = round(class_rows["mean"].max(), self.decimals)
            cells = dict.fromkeys(self.labels, "not run")
            for arm, mean, std, count in class_rows[["arm", "mean", "sd", "n"]].itertuples(index=False):
                cells[arm] = escape(self._format_score(mean, std, count)) if count else "missing"
                if not is_rare and best_mean > 0 and round(mean, self.decimals) == best_mean:
                    cells[arm] = bold_format % cells[arm]
            row_title = "Mean" if class_name == "all" else str(class_name)
            if is_rare:
                row_title += " †"
            rows.append([escape(row_title), *(cells[arm] for arm in self.labels)])
        return rows

    def markdown(self) -> str:
        """Return the caption and the table as Markdown."""
        table = format_markdown_table(self._format_rows(escape_markdown, "**%s**"), "---:")
        return f"{escape_markdown(self.caption)}\n\n{table}"

    def latex(self) -> str:
        """Return the table as LaTeX, which needs the booktabs package."""
        rows = self._format_rows(_escape_latex, r"\textbf{%s}")
        header, *class_rows, mean_row = (" & ".join(row) + r" \\" for row in rows)
        lines = [
            r"\begin{table}",
            rf"\caption{{{_escape_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * len(self.labels)}}}",
            r"\toprule",
            header,
            r"\midrule",
            *class_rows,
            r"\midrule",
            mean_row,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _repr_html_(self) -> str:
        header, *body = self._format_rows(_escape_html_cell, "<b>%s</b>")
        table = pd.DataFrame(body, columns=header).to_html(index=False, escape=False, border=0)
        return table.replace(">", f'><caption style="caption-side: top">{html.escape(self.caption)}</caption>', 1)

    def __repr__(self) -> str:
        return self.caption


def tabulate_scores(
    scores: pd.DataFrame,
    metric: str,
    labels: Mapping[str, str],
    caption: str,
    decimals: int = 1,
    rare_classes: Collection[str] = (),
) -> ScoreTable:
    """Aggregate the column `metric` of `scores` over replications. The other parameters are those of `ScoreTable`."""
    numbers = scores.groupby(["class", "arm"], sort=False)[metric].agg(mean="mean", sd="std", n="count").reset_index()
    numbers = numbers.sort_values("class", key=lambda names: names == "all", kind="stable")
    return ScoreTable(caption, numbers, labels, decimals, rare_classes)


def build_published_table(metric: str, paper_labels: Mapping[str, str]) -> ScoreTable:
    """Return the paper's own table of `metric`. `paper_labels` maps its arms to display names."""
    caption = render_text("notes", "published_table_caption", title=SCORE_TABLE_TITLES[metric])
    return tabulate_scores(read_csv(PUBLISHED_SCORES_PATH), metric, paper_labels, caption, decimals=2)


def build_score_table(data: RunData, metric: str) -> ScoreTable:
    """Return the table of `metric` for the run `data`, without writing a file."""
    rare_classes = find_rare_classes(data)
    caption = render_text(
        "notes",
        "score_table_caption",
        title=SCORE_TABLE_TITLES[metric],
        replication_count=data.scores.replication.nunique(),
        origin=data.origin,
        has_rare_classes=bool(rare_classes),
        min_box_count=MIN_TEST_BOX_COUNT,
    )
    return tabulate_scores(data.scores, metric, data.labels, caption, rare_classes=rare_classes)


def save_score_table(data: RunData, metric: str) -> ScoreTable:
    """Save the table of `metric` for the run `data` as CSV, Markdown and LaTeX, and return it."""
    table = build_score_table(data, metric)
    path = data.out / "tables" / SCORE_TABLE_NAMES[metric]
    write_csv(table.numbers.round(3), path.with_suffix(".csv"))
    path.with_suffix(".md").write_text(table.markdown(), encoding="utf-8")
    path.with_suffix(".tex").write_text(table.latex(), encoding="utf-8")
    return table


def _format_statistic(value: float, format_spec: str) -> str:
    return NOT_TESTABLE if pd.isna(value) else format(value, format_spec)


def build_verdict_table(data: RunData) -> pd.DataFrame:
    """Return the planned comparisons in `data` as text, indexed by the arm's label."""
    rows = {
        data.labels[comparison["arm"]]: {
            "gain": f"{comparison['gain']:+z.1f}",
            "95% interval": format_interval(comparison["ci_low_corrected"], comparison["ci_high_corrected"]),
            "p": _format_statistic(comparison["p_corrected"], ".3f"),
            "verdict": comparison["verdict"],
            "smallest detectable gain": _format_statistic(comparison["smallest_gain"], ".1f"),
        }
        for comparison in select_planned_comparisons(data).to_dict("records")
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def build_weed_mean_table(data: RunData) -> pd.DataFrame:
    """Return the mAP@50:95 of each arm in `data` over all classes and, if there is a crop, over the weeds alone."""
    means = {"all classes": totals(data.scores, METRICS[0]).mean()}
    if data.crops:
        class_scores = data.scores.merge(data.test_box_counts)
        weed_scores = class_scores[~class_scores["class"].isin(data.crops)]
        detector_means = weed_scores.groupby(["arm", "replication"]).apply(
            lambda rows: rows[METRICS[0]][select_classes_for_mean(rows.boxes)].mean()
        )
        means["weeds alone"] = detector_means.groupby("arm").mean() if len(detector_means) else pd.Series()
    table = pd.DataFrame(means).reindex(data.scores.arm.unique())
    return table.rename(data.labels).rename_axis(None).round(1).T


def build_near_duplicate_table(data: RunData) -> pd.DataFrame | None:
    """Return the scores in `data` with and without the test images that have a near-duplicate in training.

    Return None unless the run split single images instead of groups.
    """
    if not data.has("near_duplicates"):
        return None
    table = data.read("near_duplicates").groupby("arm", sort=False).mean().drop(columns="replication")
    columns = ["test images", "with a near-duplicate in training", "mAP@50:95, all", "mAP@50:95, without those"]
    return table.set_axis(columns, axis=1).rename(data.labels).rename_axis(None).round(1)


def save_published_comparison(data: RunData, paper_labels: Mapping[str, str]) -> pd.DataFrame | None:
    """Save the scores in `data`, by both definitions of AP, beside the paper's. Return the means over classes.

    `paper_labels` maps the paper's arms to display names. Return None unless the run is the paper's experiment.
    """
    if not data.has("as_published"):
        return None
    scores_by_source = {
        "ours": data.scores,
        "ours, by the paper's AP": data.read("as_published"),
        "the paper's": read_csv(PUBLISHED_SCORES_PATH),
    }
    scores = concat_tables(scores_by_source, "source")
    scores["class"] = scores.groupby(scores["class"].map(normalize_class_name))["class"].transform("first")
    table = scores.pivot_table(list(METRICS), ["arm", "class"], "source", sort=False).round(2)
    long_table = table.stack(0).rename_axis(["arm", "class", "metric"]).reset_index()
    write_csv(long_table, data.out / "tables" / "beside_published.csv")
    return table.xs("all", level="class").rename(paper_labels)


def save_claim_table(data: RunData) -> pd.DataFrame:
    """Test the paper's claims against the run `data`, save the table as CSV and Markdown, and return it."""
    table = evaluate_claims(
        data.scores,
        read_csv(PUBLISHED_SCORES_PATH),
        build_run_design(data),
        matches_paper_experiment(data),
        quality=data.read_if_present("quality"),
        embedding=data.read_if_present("embedding"),
        instances=data.read_if_present("instances"),
    )
    write_csv(table, data.out / "tables" / "claims.csv")
    rows = [list(table.columns), *table.to_numpy().tolist()]
    markdown = format_markdown_table([[escape_markdown(cell) for cell in row] for row in rows])
    (data.out / "tables" / "claims.md").write_text(markdown, encoding="utf-8")
    return table.set_index("claim").rename_axis(None)
