import csv
import json

import pytest
from openpyxl import load_workbook
from pyarrow import parquet

from tests.support.data import shared
from tests.support.runs import looped, saved_run
from tests.support.scoring import command, dump, read, write
from volcano_ray import InputError
from volcano_ray.data import writers
from volcano_ray.report import source

HOSTILE = [
    '=cmd|"/c calc"!A1',
    "+1+1",
    "@SUM(1)",
    "- a list",
    "-5",
    "007",
    "café 狗 😀",
    'a,"b"\nc',
]
HOSTILE += ["<r><t>x</t></r>", "http://example.org/", "_x0041_"]
CLAIMS = [
    {"text": "dog", "start": 2, "end": 5, "support": 0.25, "supported": False},
    {"text": "cat", "start": 12, "end": 15, "support": 0.9, "supported": True},
]


def run_of(folder, rows, task="run"):
    folder.mkdir(exist_ok=True)
    dump(folder / "summary.json", {"task": task, "source": {"data": str(folder.parent / "in.csv")}})
    plain = {"answer": "Yes.", "error": None, "trace": {"truncated": []}}
    write(folder / "answers.jsonl", ({"id": n} | plain | row for n, row in enumerate(rows)))
    return folder


def table(run, path):
    assert command("export", run, path)["file"] == str(path)
    match path.suffix:
        case ".csv":
            csv.field_size_limit(2**30)
            with path.open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file))
        case ".xlsx":
            sheets = [list(sheet.values) for sheet in load_workbook(path).worksheets]
            return [dict(zip(s[0], row, strict=True)) for s in sheets for row in s[1:]]
        case ".parquet":
            return parquet.read_table(path).to_pylist()
    return read(path)


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".parquet"])
def test_the_columns_are_flat_and_typed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source, "_BATCH_BYTES", 16)  # so that columns and types come late
    checks = {"initial": "A dog and a cat", "claims": CLAIMS, "unchecked": None, "added": []}
    rows = [
        {"price": 3, "sku": 1, "verdict": "mine", "trace": {"truncated": ["answer"], **checks}},
        {"price": 2.5, "sku": "A-1", "tags": ["a"], "answer": None, "error": "no", "trace": None},
        {"big": 2**70, "trace": {"truncated": [], "logprobs": [["Yes", -0.5], [".", -1.5]]}},
    ]
    found = table(run_of(tmp_path / "run", rows), tmp_path / f"a{suffix}")
    assert [{k: v for k, v in row.items() if v is not None} for row in found] == [
        {"id": 0, "price": 3, "sku": "1", "input_verdict": "mine", "answer": "Yes."}
        | {"initial_answer": "A dog and a cat", "verdict": "unsupported", "truncated": True}
        | {"unsupported_claims": "dog", "least_support": 0.25},
        {"id": 1, "price": 2.5, "sku": "A-1", "tags": '["a"]', "error": "no"},
        {"id": 2, "big": str(2**70), "answer": "Yes.", "mean_logprob": -1.0, "truncated": False}
        | {"logprobs": json.dumps(rows[2]["trace"]["logprobs"])},
    ]


def test_text_stays_text(tmp_path):
    run = run_of(tmp_path / "run", ({"answer": text, "=name": "x"} for text in HOSTILE))
    assert [row["answer"] for row in table(run, tmp_path / "a.parquet")] == HOSTILE
    in_sheet = [row["answer"].strip() for row in table(run, tmp_path / "a.xlsx")]
    assert in_sheet[:-1] == HOSTILE[:-1]
    assert in_sheet[-1] in ("_x0041_", "_x005F_x0041_")  # Excel's escape, which openpyxl may keep
    assert {c.data_type for row in load_workbook(tmp_path / "a.xlsx").active for c in row} <= {
        *"snb"
    }
    rows = table(run, tmp_path / "a.csv")
    assert [row["answer"] for row in rows] == [f"'{text}" for text in HOSTILE[:4]] + HOSTILE[4:]
    assert "'=name" in rows[0]
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_sheet_s_limits_are_told(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writers, "SHEET_ROWS", 3)
    run = run_of(tmp_path / "run", [{"answer": "😀" * 20_000}, *[{}] * 3, {"answer": "a" * 40_000}])
    rows = table(run, tmp_path / "a.xlsx")
    assert [row["id"] for row in rows] == [0, 1, 2, 3, 4]
    assert rows[0]["answer"] == "😀" * 16_380 + " [cut]"
    assert "on 3 sheets" in caplog.text
    assert "2 cells were over" in caplog.text
    assert len(table(run, tmp_path / "a.csv")[4]["answer"]) == 40_000
    assert "Excel shows only" in caplog.text


def test_a_benchmark_s_verdict_is_its_score(tmp_path):
    data = write(tmp_path / "q.jsonl", read(shared("pope/coco_pope_random.json"))[:2])
    run = saved_run(tmp_path / "run", "pope", {"data": data}, [looped("No", "Yes"), looped("Yes")])
    rows = table(run, tmp_path / "a.csv")
    assert [(r["label"], r["initial_answer"], r["answer"], r["verdict"]) for r in rows] == [
        ("yes", "No", "Yes", "right"),
        ("no", "Yes", "Yes", "wrong"),
    ]


def test_nothing_of_the_run_s_is_written_over(tmp_path):
    run = run_of(tmp_path / "run", [{}])
    (tmp_path / "in.csv").write_text("mine")
    for path in (tmp_path / "in.csv", run / "answers.jsonl"):
        with pytest.raises(InputError, match="belongs to the run"):
            command("export", run, path)
    with pytest.raises(InputError, match="must end in"):
        command("export", run, tmp_path / "a.xls")
    assert (tmp_path / "in.csv").read_text() == "mine"
