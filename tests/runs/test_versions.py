"""A run folder never gets answers from two versions of a method, or in two dtypes."""

import json
import shutil
from dataclasses import replace

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.runs.test_resuming import OLD_NAME, contents, default_location
from tests.support.chunks import METHOD, echo_rows, small_chunks
from tests.support.cluster import answers_in
from tests.support.data import ROOT
from volcano_ray import InputError, MethodSettings, ModelSettings, VolcanoError
from volcano_ray.batch.monitor import Bookkeeping
from volcano_ray.batch.saving import Destination, Report
from volcano_ray.core.method import Traits
from volcano_ray.methods import BUILT_IN
from volcano_ray.runs.answers import write_answers
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.migration import with_earlier_defaults

FAILED = [4, 9]


def looped(reply, choice, **more):
    vote = {"revision_is": "B", "reply": reply, "choice": choice}
    rounds = [{"feedback": "", "revision": "No", "decision": "kept", "votes": [vote]}]
    return {"initial": "Yes", "rounds": rounds, "stop": "kept", "truncated": [], "usage": {}} | more


SAME = [
    ("volcano", looped("Answer: A", "A")),
    ("volcano+rvd", looped("A", "A", tokens=[])),
    ("rvd", {"tokens": ["No"], "truncated": [], "usage": {}}),
]
OTHER = [
    ("volcano", looped("Answer: B", "A")),
    ("volcano+rvd", looped("A", "A", tokens=["Yes"])),
]


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(ROOT / "tests/format_1", tmp_path / "old") / OLD_NAME


def rewrite(out, mode, trace, *, is_finished, dtypes=()):
    """As if 0.1.0 had run this mode. An unfinished run had not tried its failed rows."""
    manifest = json.loads((out / "run.json").read_text()) | {"dtypes": dtypes}
    manifest["settings"]["mode"] = mode
    (out / "run.json").write_text(json.dumps(manifest))
    for part in out.glob("parts/*"):
        table = parquet.read_table(part)
        rows = [row | {"trace": row["trace"] and json.dumps(trace)} for row in table.to_pylist()]
        kept = [row for row in rows if is_finished or not row["error"]]
        parquet.write_table(pa.Table.from_pylist(kept, table.schema), part)


def resume(out, mode, **options):
    return echo_rows(
        out, out.parent / "questions.jsonl", method=replace(METHOD, mode=mode), **options
    )


@pytest.mark.parametrize(("mode", "trace"), SAME)
def test_an_earlier_version_s_run_resumes_if_its_answers_would_be_the_same(out, mode, trace):
    rewrite(out, mode, trace, is_finished=False)
    assert resume(out, mode, blocks=0) + resume(out, mode) == FAILED


@pytest.mark.parametrize(
    ("mode", "trace", "dtypes", "cause"),
    [
        *[(*each, [], f"from version 1 of {each[0][:7]}") for each in OTHER],
        (*SAME[0], ["float32", "bfloat16"], "in both float32 and bfloat16"),
    ],
)
def test_otherwise_it_says_why_not_and_stays_whole(out, mode, trace, dtypes, cause):
    rewrite(out, mode, trace, is_finished=False, dtypes=dtypes)
    before = contents(out)
    with pytest.raises(InputError, match=f"cannot be resumed.*{cause}"):
        resume(out, mode)
    assert contents(out) == before


@pytest.mark.parametrize(("mode", "trace"), OTHER)
def test_a_finished_run_opens_and_gets_no_other_version_s_answers(out, mode, trace, caplog):
    rewrite(out, mode, trace, is_finished=True)
    before = [row["answer"] for row in answers_in(out)]
    assert resume(out, mode) == resume(out, mode) == []
    assert "Failed rows are not tried again: its answers are from version 1" in caplog.text
    write_answers(str(out))
    assert [row["answer"] for row in answers_in(out)] == before


def test_a_method_s_next_version_does_not_resume_this_one_s_run(out, tmp_path, monkeypatch):
    file = out.parent / "questions.jsonl"
    assert len(echo_rows(tmp_path / "new", file, blocks=1)) < 12
    monkeypatch.setattr(BUILT_IN["direct"], "traits", Traits(version=2))
    with pytest.raises(InputError, match="from version 1 of direct, and version 2"):
        echo_rows(tmp_path / "new", file)


def test_a_run_of_format_1_keeps_the_defaults_that_it_began_with(out, tmp_path):
    def chosen(folder, **given):
        method = with_earlier_defaults(MethodSettings(**given), RunFolder(str(folder)))
        return method.recorded()["mode"], method.options.get("decide")

    rewrite(out, *SAME[2], is_finished=False)
    for _ in ("before its upgrade", "after it"):
        assert chosen(out) == ("rvd", "random-order")
        assert chosen(out, mode="vcd", decide="none") == ("vcd", "none")
        resume(out, "rvd")
    assert chosen(tmp_path / "new") == (None, None)


def test_a_folder_of_format_1_with_no_answer_has_no_defaults_to_keep(out):
    rewrite(out, *SAME[2], is_finished=False)
    shutil.rmtree(out / "parts")
    assert with_earlier_defaults(MethodSettings(), RunFolder(str(out))) == MethodSettings()


def test_an_input_that_only_begins_like_an_earlier_run_s_gets_a_new_folder(tmp_path, monkeypatch):
    small_chunks(monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path))
    runs = shutil.copytree(ROOT / "tests/format_1", tmp_path / "volcano-ray/runs")
    for _ in ("before its upgrade", "after it"):
        assert default_location(runs / "questions.jsonl", limit=11) != str(runs / OLD_NAME)
        echo_rows(runs / OLD_NAME, runs / "questions.jsonl")


def test_a_part_is_saved_only_in_the_one_dtype_that_its_folder_records(tmp_path):
    folder, manifest = RunFolder(str(tmp_path)), {"invocation": "i", "dtypes": []}
    folder.write_manifest(manifest)
    destination, books = Destination(str(tmp_path), "i", 0, ("", 0)), Bookkeeping(folder, manifest)
    first, second = ModelSettings(dtype="float32"), ModelSettings(dtype="bfloat16")

    def report(model):
        unread = dict.fromkeys(Report.__dataclass_fields__)
        return Report(**unread | {"settings": model, "unsaved": (model.dtype, b"")})

    assert not destination.is_open(first)
    books.add(report(first))
    assert destination.is_open(first)
    assert not destination.is_open(second)
    with pytest.raises(VolcanoError, match="in bfloat16, and this run is in float32"):
        books.add(report(second))
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "float32"}
