import asyncio
import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import chat, photo
from tests.support.servers import serving_chat
from volcano_ray import Image, ModelSettings
from volcano_ray.backends.endpoint import Endpoint
from volcano_ray.core.chat import Completion, Conversation, Turn
from volcano_ray.core.errors import SampleError
from volcano_ray.data import built_in
from volcano_ray.methods.claims import check_text, verify_text

IMAGE = Image(b"never decoded")
DESCRIBE = "Please describe this image in detail."


class Eyes:
    """Is sure of every object but the absent ones, which a pattern matches."""

    def __init__(self, absent, inventory="", log_odds=20.0):
        self.absent, self.inventory, self.log_odds = absent, inventory, log_odds
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        if not request.continuations:
            return Completion(self.inventory, "stop", 0, 0)
        is_absent = re.search(rf"see .*\b(?:{self.absent})s?\?", request.contexts[0].question)
        scores = {"No" if is_absent else "Yes": 0.0, "Yes" if is_absent else "No": -self.log_odds}
        replies = request.continuations
        return Completion("", "stop", 0, 0, scores=tuple(scores.get(r, -math.inf) for r in replies))


def checked(text, model, question="", function=check_text, **options):
    model = Eyes(model) if isinstance(model, str) else model
    asked = Conversation((Turn("user", question, (IMAGE,)),))
    return asyncio.run(function(model, asked, text, **options))


def named(result, supported):
    return [claim["text"] for claim in result.claims if claim["supported"] == supported]


def test_every_mention_has_its_span_and_each_object_is_asked_about_once():
    text = "☕ Two **dogs** sit by a fire truck.\n\nThe truck is red, and a dog has a fork."
    model = Eyes("fork")
    result = checked(text, model)
    assert named(result, True) == ["dogs", "fire truck", "truck", "dog"]
    assert named(result, False) == ["fork"]
    assert all(text[claim["start"] : claim["end"]] == claim["text"] for claim in result.claims)
    assert [round(claim["support"]) for claim in result.claims] == [1, 1, 1, 1, 0]
    assert sum(bool(request.continuations) for request in model.requests) == 3
    assert {request.stage for request in model.requests} == {"check"}
    assert result.unchecked is None


def test_the_questions_carry_every_image_and_no_history():
    other, model = Image(b"another"), Eyes("fork")
    turns = Turn("user", "Hi", (IMAGE,)), Turn("assistant", "A fork!"), Turn("user", "?", (other,))
    asyncio.run(check_text(model, Conversation(turns), "There is a fork on the table."))
    asked = [request.contexts[0].turns for request in model.requests]
    assert {(len(turns), turns[0].images) for turns in asked} == {(1, (IMAGE, other))}


UNHARMED = {
    "yes": ("Is there a dog?", "Yes."),
    "no": ("Is there a dog?", "No"),
    "yes in a sentence": ("Is there a dog?", "Yes, there is a dog on the sofa. The dog is asleep."),
    "yes without the word": ("Is there a dog in the image?", "There is a dog in the image."),
    "yes with no question": ("", "Yes, there is a dog in the image."),
    "a letter": ("Which is it?\nA. a dog\nB. a cat", "Answer: B"),
    "a number": ("How many dogs are there?", "3"),
    "refusal": ("Who is this?", "I'm sorry, but I can't identify people in images."),
    "negation": ("", "There are no people, cars, or dogs in the image."),
    "contraction": ("", "I don\u2019t see a dog or a cat here."),
    "denied subject": ("", "The sun is not visible in the image."),
    "without": ("", "It is a quiet scene without a car in sight."),
    "hedge": ("", "There might be a dog behind the fence."),
    "hedged subject": ("", "A dog may be hiding in the background."),
    "likelihood": ("", "The object in the corner is probably a lamp."),
    "appearance": ("", "In the background is what appears to be a boat."),
    "question": ("", "Do you mean the dog on the left?"),
    "quotation": ("", 'The text reads "Beware of the dog. Cats welcome." in red.'),
    "curly quotation": ("", "The words “fresh pizza and cake” are at the top."),
    "unfinished quotation": ("", 'The text at the top reads "Best pizza and'),
    "code": ("", "The text is `cat dog`.\n\n```\nthe dog has a bone\n```"),
    "simile": ("", "The shadow is shaped like a rabbit, and as big as a house."),
    "metaphor": ("", "There is a sea of color under a blanket of light."),
    "idiom": ("", "It is raining cats and dogs in this bird's-eye view."),
    "activities": ("", "The gathering is in its early stages, with the green of spring."),
    "cut off": ("", "It is sunny. In the background, there is a large"),
    "abstractions": ("", "The composition gives the viewer a sense of calmness and depth."),
}


@pytest.mark.parametrize("case", UNHARMED)
def test_what_claims_no_object_survives_a_model_that_denies_everything(case):
    question, text = UNHARMED[case]
    result = checked(text, ".*", question, verify_text)
    assert (result.text, result.claims, result.unchecked) == (text, [], None)


def test_a_short_answer_is_judged_and_left_as_it_is():
    result = checked("A brown dog.", "dog", "What animal is it?")
    assert (result.text, named(result, False)) == ("A brown dog.", ["dog"])


@pytest.mark.parametrize(
    ("text", "claimed"),
    [
        ("There are no cars, but there is a bus.", ["bus"]),
        ("The road has no cars, and a kite is flying.", ["road", "kite"]),
        ("A man without a hat rides a horse.", ["man", "horse"]),
        ("A kite shaped like a rabbit hangs over a barn.", ["kite", "barn"]),
        ("A cup stands on what may be a desk.", ["cup"]),
        ("There is a fork. It seems that the fork is old.", ["fork", "fork"]),
        ("It seems that the fork is old. The fork is bent.", ["fork", "fork"]),
        ('A sign reads "No dogs" beside a gate.', ["sign", "gate"]),
        ("a giraffe eating an orange near a traffic light", ["giraffe", "orange", "traffic light"]),
        ("To the left of the person standing, there is a sofa.", ["person", "sofa"]),
        ("An orange cat lies by a bowl of soup.", ["cat", "bowl", "soup"]),
    ],
)
def test_only_what_is_asserted_is_claimed(text, claimed):
    assert named(checked(text, "nothing"), True) == claimed


# The model denies forks, dogs and women.
REWRITES = [
    ("There is a cup, a fork, and a plate.", "There is a cup and a plate."),
    ("I see a cup, a bowl, a plate, and a silver fork.", "I see a cup, a bowl, and a plate."),
    ("The tray holds a fork, an apple and a cup.", "The tray holds an apple and a cup."),
    ("The tray holds a pair of forks and a cup.", "The tray holds a cup."),
    (
        "The tray holds a cup, a fork of silver, and a bowl of soup.",
        "The tray holds a cup and a bowl of soup.",
    ),
    ("I see a cup, a fork of a woman, and a plate.", "I see a cup and a plate."),
    ("There are pieces of cake and forks.", "There are pieces of cake."),
    ("Dog and cat: There are two toys.", "Cat: There are two toys."),
    ("The dog and cat are asleep.", "The cat is asleep."),
    ("There is a dog or owl in the tree.", "There is an owl in the tree."),
    ('There is a cup, with a fork that reads "Hi." A cat naps.', "There is a cup. A cat naps."),
    ("A dog and a cat are on the sofa.", "A cat is on the sofa."),
    ("A cat and a dog watch the birds.", "A cat watches the birds."),
    ("A dog and two cats are on the sofa.", "Two cats are on the sofa."),
    ("There are two forks and an apple on the table.", "There is an apple on the table."),
    ("There is a fork and two cups on the table.", "There are two cups on the table."),
    ("There is a cup and a fork with a curved tip.", "There is a cup."),
    ("In the background, a dog and a cat are playing.", "In the background, a cat is playing."),
    ("A man is sitting next to a dog.", "A man is sitting."),
    ("A man with a dog is crossing the road.", "A man is crossing the road."),
    ("A boy sits on a bench, holding a fork.", "A boy sits on a bench."),
    ("a plate of pasta with a fork", "a plate of pasta"),
    ("Next to the fork, there is a cup.", "There is a cup."),
    ("The fork is silver, and the plate is white.", "The plate is white."),
    ("The plate is white, while the fork is silver.", "The plate is white."),
    (
        "He is wearing a hat, holding a cup, and walking a dog.",
        "He is wearing a hat and holding a cup.",
    ),
    ("A cat naps. The dog's bowl is empty.", "A cat naps."),
    ("The boy is wearing a fork and protective gear.", "The boy is wearing protective gear."),
    # No limp remainder
    ("The image depicts a scene with a dog. A cat naps.", "A cat naps."),
    ("A cat naps. There are several items, including a fork.", "A cat naps."),
    ("The image depicts a rural scene with a dog.", "The image depicts a rural scene."),
    ("The cups are white, with some cups placed near a fork.", "The cups are white."),
    # What went with a sentence is named again.
    ("A cat naps. A dog lies under a table.", "A cat naps. The image also shows a table."),
    ("A woman is feeding two horses in the snow.", "The image shows horses and snow."),
    (
        "A cat naps. A cup is between a dog and a vase.",
        "A cat naps. The image also shows a cup and a vase.",
    ),
    # Pronouns
    ("A cat naps. There is a dog. It is brown. Its tail is long. I like it.", "A cat naps."),
    ("A cat naps. A woman waves. She is tall. The sky is blue.", "A cat naps. The sky is blue."),
    ("A man is sitting with a dog. It is brown.", "A man is sitting."),
    ("A man is sitting with a dog. He is smiling.", "A man is sitting. He is smiling."),
    ("A cat naps. The man holds a fork. He is smiling.", "A cat naps. The man is smiling."),
    ("A cat and a dog are asleep. They are brown.", "A cat is asleep."),
    ("There is a dog. Additionally, a cat naps.", "A cat naps."),
    # Never empty
    ("There is a dog in the image.", "The image does not appear to show a dog."),
    ("A woman is holding two forks.", "The image does not appear to show a woman or forks."),
    # Paragraphs and Markdown
    ("A cat naps.\n\nA dog barks.\n\nThe sky is blue.", "A cat naps.\n\nThe sky is blue."),
    ("I see:\n- a cup\n- a fork\n- a plate", "I see:\n- a cup\n- a plate"),
    (
        "Items:\n\n1. **Fork**: Silver. Very shiny.\n   - Long and thin.\n2. **Cup**: White.\n"
        "3. **Plate**: Round.",
        "Items:\n\n1. **Cup**: White.\n2. **Plate**: Round.",
    ),
    ("A cat naps. Other items include:\n* a fork\n* a dog", "A cat naps."),
    ("## Pets\nA dog barks.\n\n## Sky\nThe sky is blue.", "## Sky\nThe sky is blue."),
    ("There is a **cup**, a **fork** and a *plate*.", "There is a **cup** and a *plate*."),
    ("There is **a cup and a fork** here.", "There is a cup here."),
]


@pytest.mark.parametrize(("text", "corrected"), REWRITES)
def test_the_corrected_text_reads_as_if_written_so(text, corrected):
    assert checked(text, "fork|dog|woman").text == corrected


def test_a_sentence_that_runs_on_and_on_is_replaced_by_its_supported_objects():
    assert checked("There is " + "a dog, a cup, " * 40, "dog").text == "The image shows a cup."


def test_supported_markdown_keeps_every_character():
    text = "# Desk\r\n\r\n1. **Lamp**:  on.\r\n1. _Book_ ([link](http://a.b/dog))\r\n\r\n> A pen.\n"
    result = checked(text, "dog")
    assert (result.text, named(result, True)) == (text, ["Desk", "Lamp", "Book", "pen"])


@pytest.mark.parametrize(
    "text",
    [
        "Un chat sur la table.",
        "Ein Hund läuft im Park.",
        "Un perro corre por la playa con una pelota.",
        "Een hond in het park.",
        "Собака лежит на диване.",
        "一只狗在公园里。",
    ],
)
def test_another_language_is_unchecked_and_never_supported(text):
    result = checked(text, "nothing")
    assert (result.text, result.claims, result.unchecked) == (
        text,
        [],
        "the text does not read as English",
    )


def test_a_foreign_sentence_amid_english_is_kept_and_reported():
    result = checked("A zebra grazes. Un chat est sur la table. There is a dog.", "dog|table")
    assert result.text == "A zebra grazes. Un chat est sur la table."
    assert [claim["text"] for claim in result.claims] == ["zebra", "dog"]
    assert result.unchecked == "part of the text does not read as English"


def test_a_text_with_no_image_is_unchecked():
    result = asyncio.run(check_text(Eyes("dog"), chat(None, "Hi"), "There is a dog on the sofa."))
    assert (result.claims, result.unchecked) == ([], "there is no image")


def test_min_support_is_the_line_between_kept_and_removed():
    text, model = "There is a cup and a fork.", Eyes("fork", log_odds=3)
    support = checked(text, model).claims[1]["support"]
    assert checked(text, model, min_support=support).text == text
    assert checked(text, model, min_support=support + 0.001).text == "There is a cup."


def test_a_late_object_has_less_support_and_a_listed_one_more():
    def support(text, inventory=""):
        return checked(text, Eyes("fork", inventory, log_odds=1)).claims[-1]["support"]

    early = "There is a cup. There is a fork."
    late = early.replace(". ", ". " + "The cup is white. " * 30)
    assert support(late) < support(early) < support(early, "Cups, forks.")


def test_a_model_s_own_opening_is_trusted_more_than_anyone_s():
    text, doubting = "There is a cup on the table.", Eyes("cup", log_odds=2)
    assert checked(text, doubting, "What is there?", verify_text, min_support=0.6).text == text
    assert checked(text, doubting, min_support=0.6).text != text


def test_only_a_description_that_lost_an_object_gains_the_first_one_listed():
    model = Eyes("fork|dog", inventory="Lamp, cups, books, cand")
    text, cut = "There is a cup, a dog and a fork.\n\nThe cup is", "There is a cup.\n\nThe cup is"
    result = checked(text, model, DESCRIBE, verify_text)
    assert result.text == "There is a cup. The image also shows a lamp.\n\nThe cup is"
    assert result.added == ("lamp",)
    assert checked(text, model, DESCRIBE).text == cut
    assert checked(text, model, "What is on the table?", verify_text).text == cut
    assert checked(cut, model, DESCRIBE, verify_text).text == cut
    assert checked(text, Eyes("fork|dog", "Vase, lamp"), DESCRIBE, verify_text).added == ("vase",)
    assert checked(text, Eyes("fork|dog|vase", "Vase, lamp"), DESCRIBE, verify_text).added == ()


PIECES = (
    "a|the|two|dog|forks|cup|table|red|and|or|with|of|on|is|are|there|it|they|holding|which|no|"
    ",|.|:|;|'s|(|)|\"|**|\n|\n- |\n1. |\n# |while|pair|between|next to|🙂|İ"
).split("|")


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=25).map(" ".join) | st.text())
def test_any_text_gives_true_spans_and_an_answer(text):
    result = checked(text, "dog|fork")
    assert all(text[claim["start"] : claim["end"]] == claim["text"] for claim in result.claims)
    assert bool(result.text.strip()) == bool(text.strip())
    assert named(result, False) or result.text == text


def endpoint(respond):
    with serving_chat(respond) as server:
        model = Endpoint(ModelSettings(model="m", endpoint=server.url), retries=0)
        return asyncio.run(check_text(model, chat(photo(0), ""), "There is a cup and a fork."))


def test_an_endpoint_that_gives_only_its_likeliest_token_is_enough():
    def respond(body, _):
        if not body.get("logprobs"):
            return "A cup."
        reply = "no" if "fork" in body["messages"][0]["content"][-1]["text"] else "Yes"
        step = {"token": reply, "logprob": -0.001, "top_logprobs": []}
        choice = {"message": {"content": reply}, "logprobs": {"content": [step]}}
        return 200, json.dumps({"choices": [choice]})

    assert endpoint(respond).text == "There is a cup."


def test_an_endpoint_without_log_probabilities_leaves_the_text_unchecked():
    result = endpoint(lambda *_: "No")
    assert (result.text, result.claims) == ("There is a cup and a fork.", [])
    assert "log-probabilities" in result.unchecked


def test_a_failing_endpoint_fails_the_check():
    with pytest.raises(SampleError, match="500"):
        endpoint(lambda *_: (500, "{}"))


def test_a_real_model_catches_a_false_object(smolvlm):
    asked = chat(Image(built_in.photo("coffee")), "")
    text = "A cup, a spoon and a laptop are on the table."
    result = asyncio.run(check_text(smolvlm.generator, asked, text))
    assert result.text == "A cup and a spoon are on the table."
