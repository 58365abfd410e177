"""A user's own questions, and several modes in one run."""

import json
from decimal import Decimal

import pytest

from tests.support.data import photo
from tests.support.scoring import command, read, score, write
from tests.support.servers import serving_chat
from volcano_ray import InputError, VolcanoError
from volcano_ray.core.extraction import read_number
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.qa import Qa

COLOURS = {"A": "red", "B": "dark blue"}
# The row's own cells, a right reply and a wrong one.
KINDS = [
    ({"question": "Is there a dog?", "answer": "Yes"}, "There is a dog.", "No."),
    ({"question": "Is there a dog?", "answer": False}, "I see no dog.", "Yes"),
    ({"question": "Is there a dog?", "answer": 1}, "Yes.", "No."),
    ({"question": "How many dogs?", "answer": 1}, "There is one dog.", "There are 11."),
    ({"question": "What is the price?", "answer": "1200.0"}, "$1,200", "120"),
    ({"question": "Colour?", "answer": "b", **COLOURS}, "It is dark blue.", "A"),
    ({"question": "Colour?", "answer": "red", "options": ["red", "blue"]}, "A.", "(B)"),
    ({"question": "Colour?", "answer": "B", "choices": "red|blue"}, "Blue", "Red"),
    ({"question": "Which? A) cat B) dog", "answer": "B"}, "A dog.", "A) cat"),
    ({"question": "What is it?", "answer": "a sofa|couch"}, "Two couches.", "Not a sofa, a bed."),
    ({"question": "Who?", "answer": ["man", "boy"]}, "The boy.", "A woman."),
    ({"question": "Weight?", "answer": "2 kg"}, "It is 2kg.", "1.2 kg"),
    ({"question": "Weight?", "answer": "2 kg"}, "2", "2 g"),
    ({"question": "Price?", "answer": "$4.50"}, "$4.5", "$14.50"),
    ({"question": "Share?", "answer": 0.25}, "25%", "12.25%"),
    ({"question": "Language?", "answer": "C++"}, "It is C++.", "It is C#."),
    ({"question": "When?", "answer": "2024-03-05 00:00:00"}, "On 2024-03-05.", "2024-03-06"),
    ({"question": "Which? (a)cat (b)dog", "answer": "a"}, "It is a cat.", "It is a dog."),
    ({"question": "Which?", "answer": "A", "option_a": "cat", "option_b": "dog"}, "Cat", "A dog"),
    ({"question": "Which letter?", "answer": "A"}, "A.", "It is a B."),
    ({"question": "Can you count the dogs?", "answer": 1}, "1", "Yes, there are three dogs."),
    ({"question": "In this photo, is there a dog?", "answer": 1}, "Yes", "No"),
    ({"question": "What?", "answer": "['knife', 'child']"}, "Some knives.", "A fork."),
    ({"question": "这是什么", "answer": "狗"}, "这是一只狗。", "这是一只猫。"),
]


def data_of(folder, rows):
    numbered = ({"id": n, "image": f"{n}.png", **row} for n, row in enumerate(rows))
    return write(folder / "mine.jsonl", numbered)


def answers_of(folder, texts):
    return write(folder / "said.jsonl", ({"id": n, "answer": t} for n, t in enumerate(texts)))


@pytest.mark.parametrize(("said", "accuracy"), [(1, 1), (2, 0)])
def test_each_kind_of_answer(tmp_path, said, accuracy):
    data = data_of(tmp_path, (kind[0] | {"Category": n} for n, kind in enumerate(KINDS)))
    found = score("qa", data, answers_of(tmp_path, (kind[said] for kind in KINDS)))
    assert found["groups"] == {str(n): {"accuracy": accuracy} for n in range(len(KINDS))}
    assert (found["unreadable"], found["status"], found["official"]) == (0, 0, None)
    low, high = found["intervals"]["accuracy"]
    assert low <= accuracy <= high
    assert 0 < found["controls"]["always the commonest answer"]["metrics"]["accuracy"] < 1


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3", 3),
        ("Twenty-one.", 21),
        ("There are no dogs in the image.", 0),
        ("None.", 0),
        ("There are three dogs: two black ones and one white.", 3),
        ("There are 2 dogs. One is asleep.", 2),
        ("I see 2 on the left. There is 1 on the right. So the total is 3.", 3),
        ("2 + 3 = 5", 5),
        ("-4.5 degrees", -4.5),
        ("Of the 7 animals, 2 are dogs.", 2),
        ("2 or 3", None),
        ("3-4", None),
        ("At least 3", None),
        ("No.", None),
        ("Two hundred", None),
        ("I cannot tell whether there are 3.", None),
    ],
)
def test_a_number_is_read_only_where_one_is_meant(reply, number):
    wanted = None if number is None else Decimal(number)
    assert read_number(reply, "How many of the 7 animals are dogs?") == wanted


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("I see one shelf with four bottles.", 4),
        ("There are two shelves. They hold four bottles.", 4),
        ("There is not a single bottle.", 0),
        ("There are four bottles, no cans.", 4),
        ("There are 4 half-empty bottles.", 4),
        ("There are five bottles: two red bottles and three green ones.", 5),
        ("There are 2 or 3 bottles.", None),
        ("There is no clear view of the shelf.", None),
    ],
)
def test_the_number_beside_the_thing_that_is_counted_comes_first(reply, number):
    assert read_number(reply, "How many bottles are there?") == number


def test_an_answer_file_s_ids_and_labels_are_not_taken_on_trust(tmp_path):
    (data := tmp_path / "a.csv").write_text(
        "image,question,answer\na.png,Red? ,yes\nb.png,Red?,no\n", "utf-8-sig"
    )
    (said := tmp_path / "b.csv").write_text(
        "id,image,question,answer\n1.0,a.png,Red?,Yes\n2,b.png,Red? ,No"
    )
    assert score("qa", data, said)["metrics"] == {"accuracy": 1}
    said.write_text("image,question,answer,mine\na.png,Red?,yes,no\nb.png,Red?,no,yes\n")
    with pytest.raises(InputError, match="the data's own answers"):
        score("qa", data, said)
    assert score("qa", data, said, "--prediction-column", "mine")["metrics"] == {"accuracy": 0}


def test_options_are_shown_to_the_model_and_the_answer_is_not(tmp_path):
    data = data_of(tmp_path, [KINDS[5][0]])
    (sample,) = Qa(Sources(data=str(data))).read(with_images=True).samples
    assert sample.messages[0].text.startswith("Colour?\nA. red\nB. dark blue\nAnswer with")


def test_a_long_answer_takes_a_judge(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    long = {"question": "Why?", "answer": "Because the road is wet and it is dark."}
    data = data_of(tmp_path, [long, KINDS[0][0], KINDS[9][0]])
    answers = answers_of(tmp_path, ["Rain at night.", "Yes", "A settee."])
    alone = score("qa", data, answers)
    assert (alone["unscored"], alone["metrics"], alone["status"]) == (1, {"accuracy": 0.5}, 1)
    with serving_chat(lambda *_: "Score: 1") as judge:
        found = score("qa", data, answers, "--judge-model", "m", "--judge-endpoint", judge.url)
    assert (found["metrics"], len(judge.requests)) == ({"accuracy": 1}, 2)


def test_column_flags_and_refusals(tmp_path):
    (data := tmp_path / "a.csv").write_text("sku;foto;ask;truth;said\n7;a.png;Is it red?;no;No.\n")
    flags = (
        "--id-column sku --image-column foto --question-column ask --answer-column truth".split()
    )
    assert (
        score("qa", data, data, *flags, "--prediction-column", "said")["metrics"]["accuracy"] == 1
    )
    for more, cause in [
        ([], "only sku, foto, ask, truth, said"),
        (flags[:6], "no `answer`. Its columns are .*truth, said. .*--answer-column"),
        (flags, "the data's own answers"),
        (
            [*flags, "--prediction-column", "x"],
            "no `x` for --prediction-column. Its columns are sku",
        ),
    ]:
        with pytest.raises(InputError, match=cause):
            score("qa", data, data, *more)
    for row, cause in [
        ({"answer": " "}, "no `answer`"),
        ({"answer": "C", **COLOURS}, "one option"),
    ]:
        with pytest.raises(InputError, match=f"line 1: .*{cause}"):
            score("qa", data_of(tmp_path, [{"question": "Why?", **row}]), data)


PLUGIN = """
from volcano_ray import Answer
async def always(model, chat, sampling, *, word: str = "No"):
    return Answer(word)
"""


def test_several_modes_share_a_run_and_are_paired(tmp_path, toy_folder, toy):
    (tmp_path / "a.png").write_bytes(photo(1).data)
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    rows = [{"image": "a.png", "question": "Is there a dog?", "answer": "yes", "variant": "x"}]
    arguments = ["eval", "qa", "--data", data_of(tmp_path, rows), "--model", toy_folder]
    arguments += "--out", tmp_path / "run", "--max-new-tokens", 4, "--logprobs", "--contrast", 3
    arguments += "--mode", f"direct,icd,{plugin}:always", "--word", "Yes", "--dtype", "float32"
    found = command(*arguments)
    direct, icd, always = read(tmp_path / "run/answers.jsonl")
    for row, mode in ((direct, "direct"), (icd, "icd")):
        alone = toy.ask(photo(1), "Is there a dog?", mode=mode, max_new_tokens=4, contrast=3)
        assert row["answer"] == alone.text == "".join(text for text, _ in row["trace"]["logprobs"])
        assert found["variants"][f"mode={mode}"]["usage"] == alone.trace["usage"]
    assert (always["answer"], always["input_variant"]) == ("Yes", "x")
    assert found["variants"]["mode=always"]["against_first"]["fixed"] == 1
    assert (found["settings"]["mode"], found["counters"]["vision_passes"]) == (
        "direct,icd,always",
        1,
    )
    assert command(*arguments)["resumed"] == 3
    with pytest.raises(InputError, match="--top-k was 0 and is now 5"):
        command(*arguments, "--top-k", 5)
    assert json.loads((tmp_path / "run/run.json").read_text())["method_sources"]["always"]


def test_a_judge_has_no_token_limit_and_an_empty_account_stops_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = data_of(tmp_path, [KINDS[9][0]])
    error = {"message": "Out of credit", "type": "insufficient_quota", "code": "insufficient_quota"}
    with serving_chat(lambda *_: (429, json.dumps({"error": error}))) as judge:
        flags = "--judge-model", "m", "--judge-endpoint", judge.url
        with pytest.raises(VolcanoError, match="no quota left"):
            score("qa", data, answers_of(tmp_path, ["A settee."]), *flags)
    assert not judge.requests[0].keys() & {"max_tokens", "max_completion_tokens"}
