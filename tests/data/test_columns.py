"""Files that would lose rows or photos in silence."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.data.test_inputs import read_questions, saved
from tests.support.chunks import small_chunks
from tests.support.data import photo, shared
from volcano_ray import InputError
from volcano_ray.batch.dataset import _pack
from volcano_ray.core.chat import Turn
from volcano_ray.data.columns import DatasetColumnNames
from volcano_ray.data.user_input import UserInput
from volcano_ray.runtime.grouping import BlockSize
from volcano_ray.runtime.packed import unpacked


def case(name):
    return str(shared(f"../cases/files/{name}"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("inch_marks.tsv", "line 3: a quotation mark opens a cell there.* to line 5"),
        ("names_only.csv", "needs a header"),
        ("other_names.csv", "columns are sku, foto.* --image-column foto"),
    ],
)
def test_a_file_that_would_lose_rows_or_photos_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        read_questions(case(name), question="Why?")


def test_llama_factory_s_rows_get_their_photos():
    one, two = read_questions(case("llama_factory.json"), images="/coco").samples
    first, second = (f"/coco/COCO_val2014_000000000{id}.jpg" for id in (139, 802))
    assert one.messages == (Turn("user", "What is in the photo?", (first,)),)
    assert [(m.text, m.images) for m in two.messages] == [
        ("Is there a cat?", (second,)),
        ("No.", ()),
        ("A dog?", ()),
    ]


def test_each_placeholder_takes_its_own_image(tmp_path):
    turns = [("user", "<image>One"), ("assistant", "Ok"), ("user", "<image>What is <image>?")]
    row = {"messages": [{"role": r, "content": c} for r, c in turns], "images": ["/a", "/b"]}
    (sample,) = read_questions(saved(tmp_path, "a.json", json.dumps(row))).samples
    assert [(m.text, m.images) for m in sample.messages[::2]] == [
        ("One", ("/a",)),
        ("What is <image>?", ("/b",)),
    ]


def test_the_flags_name_the_columns_and_nothing_is_lost(tmp_path):
    file = saved(tmp_path, "a.csv", "id,SKU,Main Foto,image,Frage\n1,A-1,a.jpg,old,Warum?\n")
    names = {"id_column": "sku", "image_column": "Main Foto", "question_column": "Frage"}
    (sample,) = read_questions(file, **names).samples
    assert (sample.id, sample.images) == ("A-1", (f"{tmp_path}/a.jpg",))
    assert sample.columns == {
        "image": "a.jpg",
        "question": "Warum?",
        "input_id": "1",
        "input_image": "old",
    }
    with pytest.raises(InputError, match=r"no `bild` for --image-column\. Its columns are id, sku"):
        read_questions(file, **names | {"image_column": "bild"})


@pytest.mark.parametrize(
    "cell",
    [
        "a.JPG",
        ["x", "https://h/a.png?s=1"],
        photo(0).data,
        {"bytes": photo(0).data},
        "data:image/x",
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_an_image_under_another_name_is_never_passed_over(tmp_path, cell):
    def read(row, **options):
        parquet.write_table(pa.Table.from_pylist([row | {"bild": cell}]), tmp_path / "a.parquet")
        return read_questions(str(tmp_path / "a.parquet"), **options).samples[0]

    with pytest.raises(InputError, match="--image-column bild"):
        read({"question": "Why?"})
    null = {"question": "Why?", "image": None}
    for row in (null, {"messages": [{"role": "user", "content": "Why?"}]}):
        assert "`bild` seems to hold one" in read(row).error
    assert read(null, image_column="image").error is None


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('image,question\na.jpg,"Look.\nRed, or blue?"\n', 1),
        ('image,question\na.jpg,"Why?\n"\nb.jpg,Is it 12" long?\n', 2),
        ('image,question\na.jpg,"Wide?\nb.jpg,Over 12"\n', None),
        ('image;question;n\r\na.jpg;"Wide?;1\r\n\r\nb.jpg;Over 12";2\r\n', None),
        ('image, question\na.jpg, "Big sign?\nb.jpg, A dog?\nc.jpg, Is it 12"\nd.jpg, Ok\n', None),
        ('question, image\n"Big sign, https://h/1\nIs it 12", https://h/2\n', None),
        ('id, question\nq9, "Big sign\nq10, Is it 12"\n', None),
        ('image\tquestion\tnote\na.jpg\t"Big sign?\nb.jpg\tA dog?\nc.jpg\tIs it 12"\n', None),
        ('image\tquestion\tn\na.jpg\t"Big?\tyes\nb.jpg\tA dog?\nc.jpg\tIs it 12"\tno\n', None),
        ('image\n"a.jpg\nb.jpg\nc 12"\nd.jpg\n', None),
        ('question\n"Big sign?\nA dog?\nIs it 12"\nWhy?\n', None),
        ('question\n"How many?\nA. 1\nB. 2"\n"Who?\nWhere?\nWhy?"\n', 2),
        ('image, question\na.jpg, "Look, here.\nRed, or blue?"\n', 1),
        ('image,question,n\na.jpg,"Compare it with\nb.jpg",1\n', 1),
        ('id,image,question\n1,a.jpg,"Which price?\n1,000\n2,000"\n', 1),
        ('image\tquestion\tnote\na.jpg\t"Sum these:\nx\t1\ny\t2"\n', 1),
    ],
)
def test_a_cell_of_several_lines_is_told_from_a_stray_mark(tmp_path, text, rows):
    file = saved(tmp_path, "a.csv", text)
    if rows:
        assert len(read_questions(file).samples) == rows
    else:
        with pytest.raises(InputError, match="line 2: a quotation mark"):
            read_questions(file)


def turn(**more):
    return {"role": "user", "content": "Dog?", **more}


def second_row(tmp_path, row, **options):
    first = {options.get("image_column", "image"): "/first.jpg", "question": "Why?"}
    asked = row if "messages" in row else row | {"question": "Why?"}
    file = saved(tmp_path, "a.json", json.dumps([first, asked]))
    return read_questions(file, **options).samples[1]


@pytest.mark.parametrize(
    ("row", "images"),
    [
        ({"messages": [turn(images=["/a.jpg"])]}, [("/a.jpg",)]),
        ({"image": "/a.jpg", "history": [turn(image="/b.jpg")]}, [("/a.jpg", "/b.jpg"), ()]),
        ({"history": [turn(image=""), turn(image="/b.jpg")]}, [(), ("/b.jpg",), ()]),
        ({"image": "/a.jpg", "messages": [turn(image="/a.jpg", mask="m.png")]}, [("/a.jpg",)]),
        ({"image": "/a.jpg", "image_id": "7", "image_url": "https://h/7.jpg"}, [("/a.jpg",)]),
        ({"image": "/a.jpg", "mask": "m.png", "image_mask": "m.png"}, [("/a.jpg",)]),
        ({"image": "/a.jpg", "images": ["/a.jpg"], "image_2": ""}, [("/a.jpg",)]),
        ({"image": None, "image_id": "7", "url": "https://h/article"}, [()]),
        ({"messages": [turn(name="Ann")], "source_url": "https://h/article"}, [()]),
    ],
)
def test_a_turn_s_images_are_read_and_what_describes_a_photo_is_carried(tmp_path, row, images):
    sample = second_row(tmp_path, row)
    assert (sample.error, [message.images for message in sample.messages]) == (None, images)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "a.jpg", "image_2": "b.jpg"}, "`image_2` seems to hold a further image"),
        ({"image": "a.jpg", "Second Photo": "https://h/2"}, "`Second Photo` seems"),
        ({"image": "a.jpg", "images": ["a.jpg", "b.jpg"]}, "`images` seems"),
        ({"image": None, "image_url": "https://cdn/i/123"}, "`image_url` seems to hold one"),
        ({"image": None, "img_path": "photos/123"}, "`img_path` seems"),
        ({"messages": [turn()], "url": "https://cdn/i/123"}, "`url` seems"),
        ({"messages": [turn(image_url="https://cdn/i/123")]}, "`image_url` seems"),
        ({"image": "a.jpg", "history": [turn(attachments=["b.jpg"])]}, "`attachments` seems"),
        ({"history": [turn(role="system", images=["a.jpg"])]}, "only a user's message"),
    ],
)
def test_a_row_fails_if_an_image_of_its_would_go_unseen(tmp_path, row, cause):
    assert cause in second_row(tmp_path, row).error


def test_a_named_image_column_is_the_only_one_but_excuses_no_row_that_lacks_it(tmp_path):
    def error(**row):
        return second_row(tmp_path, row, image_column="pic").error

    assert "no `pic`, but `image` seems" in error(image="b.jpg")
    assert "no `pic`, but `image` seems" in error(image="b.jpg", pic=None)
    assert "no `pic`, but `photo` seems" in error(photo="b.jpg")
    assert error(source="page3.png") is error(pic="a.jpg", image="b", image_2="c.jpg") is None
    file = saved(tmp_path, "a.json", json.dumps({"messages": [turn()], "url": "https://h/1"}))
    assert read_questions(file, image_column="image").samples[0].error is None


@pytest.mark.parametrize("rows", [4, 5, 10])
def test_a_shard_s_columns_are_checked_wherever_it_begins(tmp_path, monkeypatch, rows):
    small_chunks(monkeypatch)
    first = saved(tmp_path, "0.csv", "image,question\n" + "a.jpg,Why?\n" * rows)
    source = UserInput(first, saved(tmp_path, "1.csv", "file,question\na,Why?\n"))
    with pytest.raises(InputError, match=r"1\.csv has no `image` column"):
        list(source.chunks())
    if rows >= 5:  # as a resume reads it
        with pytest.raises(InputError, match=r"1\.csv has no `image` column"):
            list(source.chunks(next(source.chunks()).end))


def test_a_dataset_s_columns_are_named_by_keyword():
    def sample(row, **names):
        blocks = _pack(pa.Table.from_pylist([row]), DatasetColumnNames(**names), "/", BlockSize(2))
        (((only,), carried),) = unpacked(blocks)
        assert carried.to_pylist() == [row]
        return only

    row = {"image": None, "question": "Why?", "source": "page3.png"}
    assert sample(row).error.endswith("with image_column")
    assert sample(row, image="image").error is None
    named = sample({"Image": "a.jpg", "prompt": "Why?"}, image="Image", question="prompt")
    assert named.messages == (Turn("user", "Why?", ("/a.jpg",)),)
    with pytest.raises(InputError, match=r"Name one with question_column\.$"):
        sample({"image": "a.jpg", "prompt": "Why?"})
