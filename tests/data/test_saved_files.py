"""Files as people and their spreadsheets save them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from tests.support.data import case
from tests.support.scoring import dump
from volcano_ray import InputError
from volcano_ray.data import user_input
from volcano_ray.data.conversations import read_conversations
from volcano_ray.data.regions import read_regions
from volcano_ray.data.tables import keyed_rows, read_rows
from volcano_ray.data.user_input import UserInput

PHOTOS = ["COCO_val2014_000000000139.jpg", "COCO_val2014_000000000802.jpg"]
PLAIN = ["Is there a dog?", "Is there a cat?"]


def asked(path, **flags):
    samples = [s for chunk in UserInput(str(path), **flags).chunks() for s in chunk.samples]
    return [(str(s.id), *s.images, s.error or s.messages[-1].text) for s in samples]


@pytest.mark.parametrize(
    ("name", "questions"),
    [
        ("title_row.csv", PLAIN),
        ("excel_sep_line.csv", PLAIN),
        ("llava_questions.jsonl", PLAIN),
        (
            "windows_1252.csv",
            ["Is this a café\u2019s terrace?", "Is there a crème brûlée on the table?"],
        ),
        ("excel_unicode.txt", ["Is this a café?", "这里有狗吗\uff1f"]),
    ],
)
def test_the_cases_read_as_clean_files(name, questions):
    assert asked(case(f"files/{name}")) == list(zip("12", PHOTOS, questions, strict=True))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("inch_marks.tsv", "line 3"),
        ("names_only.csv", "needs a header"),
        ("other_names.csv", "sku, foto.*--image-column"),
    ],
)
def test_the_cases_that_cannot_be_read_say_why(name, cause):
    with pytest.raises(InputError, match=cause):
        asked(case(f"files/{name}"), question="Why?")


def test_llama_factory_s_records_are_asked_and_trained_on(tmp_path):
    records = json.loads(case("files/llama_factory.json").read_text())
    wanted = [("0", PHOTOS[0], "What is in the photo?"), ("1", PHOTOS[1], "A dog?")]
    assert asked(case("files/llama_factory.json")) == wanted
    for record in records:
        record["messages"].append({"role": "assistant", "content": "A room."})
    path = dump(tmp_path / "a.json", records)
    assert asked(path) == wanted
    alpaca = {"instruction": "<image>What", "input": "is it?", "output": "A room.", "images": ["a"]}
    alpaca["history"] = [["Hi", "Hello"]]
    turns = [{"from": "human", "value": "<image>\nWhy?"}, {"from": "gpt", "value": "So."}]
    dump(path, [alpaca, {"image": "b", "conversations": turns}])
    assert asked(path) == [("0", "a", "What\nis it?"), ("1", "b", "Why?")]
    dump(path, [*records, alpaca])
    assert [(s.images, [m.text for m in s.messages]) for s in read_conversations(str(path))] == [
        ((PHOTOS[0],), ["What is in the photo?", "A room."]),
        ((PHOTOS[1],), ["Is there a cat?", "No.", "A dog?", "A room."]),
        (("a",), ["Hi", "Hello", "What\nis it?", "A room."]),
    ]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Is it 30° or £5?"),
        ("cp1252", "Är det en björn?"),
        ("cp1252", "Is it a café?"),
        ("cp1251", "Есть ли собака?"),
        ("gbk", "这里有狗吗"),
        ("shift_jis", "犬はいますか"),
        ("utf-8", "£5?"),
        ("utf-8-sig", "Why?"),
    ],
)
@pytest.mark.parametrize("before", [0, 20_000])
def test_a_lone_accent_is_read_wherever_it_is(tmp_path, encoding, question, before):
    text = "image,question\r\n" + "a.jpg,Is there a dog?\r\n" * before + f"b.jpg,{question}\r\n"
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert list(read_rows(str(tmp_path / "a.csv"), ()))[-1].cells == {
        "image": "b.jpg",
        "question": question,
    }


def test_a_stray_byte_in_utf_8_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("question\nUne crème brûlée?\n".encode() + b"Un caf\xe9?\n")
    with pytest.raises(InputError, match="line 3 is not utf-8"):
        list(read_rows(str(tmp_path / "a.csv"), ()))


@settings(max_examples=150)
@given(st.text(), st.integers(0, 3))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, text, shift):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    rows = [{"a": "x" * (2**16 - 12 + shift) + text}, {"a": text}]  # a block ends within it
    path.write_bytes("\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode())
    assert [row.cells for row in read_rows(str(path), ())] == rows


@pytest.mark.parametrize(
    "top",
    ["Audit, May, 2026, part 2\n", '"Shelf audit, May";;\n;;\nBy:;Stores;\n', "sep=;\nAudit\n"],
)
def test_titles_are_passed_over_also_when_resuming(tmp_path, monkeypatch, top):
    rows = [(str(n), f"{n}.jpg", "Red, or blue?") for n in range(9)]
    (path := tmp_path / "a.csv").write_text(
        top + "\n".join(map(";".join, [("ID", "Image", "Question"), *rows]))
    )
    if top.startswith("Audit,"):
        path.write_text('"' + path.read_text().replace("\n", '"\n', 1))
    assert asked(path) == rows
    monkeypatch.setattr(user_input, "_FIRST_CHUNK", user_input._Limits(4, 10**9))
    source = UserInput(str(path))
    later = next(source.chunks(next(source.chunks()).end))
    assert [sample.id for sample in later.samples] == list("45678")
    assert later.places["4"].endswith(f"line {top.count('\n') + 6}")


def test_a_workbook_s_title_is_passed_over_and_a_row_is_not_taken_for_a_header(tmp_path):
    book = Workbook()
    for row in (["Shelf audit"], [], ["image", "question", "note"], ["a.jpg", "Why?", "image"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert asked(tmp_path / "a.xlsx") == [("0", "a.jpg", "Why?")]
    (tmp_path / "a.csv").write_text("sku,kind\n1,image\n2,text\n")
    assert len(list(read_rows(str(tmp_path / "a.csv"), ("image",)))) == 2


def test_deep_nesting_is_refused(tmp_path):
    for depth in (5000, 500_000):
        deep = "[" * depth + "]" * depth
        (tmp_path / "a.jsonl").write_text(f'{{"image": "a.jpg", "question": "Why?", "x": {deep}}}')
        with pytest.raises(InputError, match="nested too deeply"):
            asked(tmp_path / "a.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_gqa_s_and_visual_genome_s_files_in_any_encoding(tmp_path, encoding):
    def saved(value):
        text = json.dumps(value, ensure_ascii=False, indent=1).replace("\n", "\r\n")
        (tmp_path / "a.json").write_bytes(text.encode(encoding))
        return str(tmp_path / "a.json")

    region = {"image_id": 7, "phrase": "a café", "x": 1, "y": 2.0, "width": "3", "height": 4}
    assert read_regions(saved([{"regions": [region]}])) == {"7": [("a café", 1, 2, 3, 4)]}
    ((id, row),) = keyed_rows(saved({"007": {"question": "Is it a café?"}}))
    assert (id, row.cells) == ("007", {"question": "Is it a café?"})


def test_a_workbook_s_id_keeps_the_zeros_that_it_shows(tmp_path):
    book = Workbook()
    for row in (["id", "image", "question"], [7, "a.jpg", "Why?"], [8, "a.jpg", "How?"]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert [id for id, *_ in asked(tmp_path / "a.xlsx")] == ["007", "8"]
