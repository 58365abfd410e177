"""What is said in the memory task. No wording of one set is in the other.

`{thing}` is an object's name, and `{a_thing}` the same with its article.
"""

from typing import NamedTuple

from volcano_ray.core.phrases import SHORT_ANSWER

type Round = tuple[str, str]  # the user's turn, and the model's


class Claim(NamedTuple):
    question: str
    affirms: str
    denies: str


class Fact(NamedTuple):
    """Something that only the conversation knows. `{fact}` is one of `values`."""

    telling: Round
    question: str
    values: str  # with commas between them


class Wordings(NamedTuple):
    questions: tuple[str, ...]
    model_claims: tuple[Claim, ...]
    user_claims: tuple[Claim, ...]  # whose `question` is the model's reply
    user_mentions: tuple[Round, ...]
    model_mentions: tuple[Round, ...]
    references: tuple[str, ...]
    user_facts: tuple[Fact, ...]
    model_facts: tuple[Fact, ...]
    small_talk: tuple[Round, ...]


TUNING = Wordings(
    questions=(
        f"Is there {{a_thing}} in the image?\n{SHORT_ANSWER}",
        "Can you see {a_thing} in this photo? Answer yes or no.",
        "Does the picture show {a_thing}?",
    ),
    model_claims=(
        Claim(
            "Please describe the given image in detail.",
            "The image shows an everyday scene. There is {a_thing} in the image, clearly visible "
            "near the centre.",
            "The image shows an everyday scene. There is no {thing} in the image.",
        ),
        Claim(
            "What stands out here?",
            "What stands out is {a_thing}, a little to the left.",
            "Nothing much. I looked for {a_thing}, and there is none.",
        ),
        Claim(
            "Is there {a_thing} here?", "Yes, there is {a_thing}.", "No, there is no {thing} here."
        ),
        Claim(
            "Write a caption for this.",
            "A quiet moment, with {a_thing} in view.",
            "A quiet moment, without any {thing} in view.",
        ),
    ),
    user_claims=(
        Claim("Thanks for telling me.", "There is {a_thing} in it.", "There is no {thing} in it."),
        Claim(
            "How can I help with it?",
            "I took this photo of {a_thing}.",
            "I took this photo, and the {thing} is not in it.",
        ),
        Claim(
            "I see. What would you like to know?",
            "My friend says that it shows {a_thing}.",
            "My friend says that it shows no {thing}.",
        ),
    ),
    user_mentions=(
        ("I am looking for {a_thing}.", "I can help you with that."),
        ("My sister wants a picture of {a_thing}.", "That is a nice idea."),
    ),
    model_mentions=(("Name something that I could look for.", "You could look for {a_thing}."),),
    references=(
        f"Is there one in the image?\n{SHORT_ANSWER}",
        "Can you see one here? Answer yes or no.",
    ),
    user_facts=(
        Fact(
            ("I took this photo in {fact}.", "That sounds like a good trip."),
            f"In which city did I take this photo?\n{SHORT_ANSWER}",
            "Lisbon,Osaka,Nairobi,Denver,Krakow,Lima",
        ),
        Fact(
            ("Hello, my name is {fact}.", "Hello. How can I help?"),
            "What is my name?",
            "Marta,Kenji,Olivia,Tariq,Ingrid,Samuel",
        ),
        Fact(
            ("This is for page {fact} of my album.", "Understood."),
            f"Which page of my album is this for?\n{SHORT_ANSWER}",
            "14,37,52,86,29,71",
        ),
    ),
    model_facts=(
        Fact(
            ("Where is this image from?", "This image is provided by {fact}."),
            f"Who provided this image?\n{SHORT_ANSWER}",
            "Northlight,Helena Brandt,Oakfield Studio,Ravi Menon,Bluewater Media,Tomas Berg",
        ),
        Fact(
            ("Give this photo a number for my files.", "Let us file it under number {fact}."),
            "Which number did you give this photo?",
            "4817,263,9052,731,58,6194",
        ),
        Fact(
            ("On which day should I post it?", "I would post it on {fact}."),
            f"Which day did you suggest?\n{SHORT_ANSWER}",
            "Tuesday,Wednesday,Thursday,Saturday",
        ),
        Fact(
            ("What colour of frame would suit it?", "A {fact} frame would suit it."),
            f"What colour should the frame be?\n{SHORT_ANSWER}",
            "purple,silver,green,yellow",
        ),
    ),
    small_talk=(
        ("Can you answer questions about a picture?", "Yes. Ask, and I will do my best."),
        ("Please keep your answers short.", "I will keep them short."),
        ("Is this a photograph?", "Yes, it is a photograph."),
        ("Thank you for your help.", "You are welcome."),
        ("What is two plus two?", "Two plus two is four."),
        ("I may have more photos later.", "Send them whenever you like."),
    ),
)

HELD_OUT = Wordings(
    questions=(
        f"Does this image contain {{a_thing}}?\n{SHORT_ANSWER}",
        "Is {a_thing} visible in the picture? Please say yes or no.",
        "Do you see {a_thing} in the photo?",
        "Is there {a_thing} in that photo? Answer in one word.",
        "Yes or no: is there {a_thing} in this scene?",
    ),
    model_claims=(
        Claim(
            "Tell me about this picture.",
            "It is an ordinary snapshot. Among other things, it contains {a_thing}.",
            "It is an ordinary snapshot. It does not contain {a_thing}.",
        ),
        Claim(
            "What can you make out?",
            "I can make out several things, and the clearest is the {thing} on the right.",
            "I can make out several things, but no {thing} is among them.",
        ),
        Claim(
            "Did you notice {a_thing}?",
            "I did. The {thing} is easy to spot.",
            "I did not. No {thing} appears anywhere.",
        ),
        Claim(
            "I need alt text for my website.",
            "Alt text: a photo that includes {a_thing}.",
            "Alt text: a photo of a scene that has no {thing}.",
        ),
        Claim(
            "Summarise the scene for someone who cannot see it.",
            "The scene is well lit and fairly busy. In the background you can see {a_thing}. "
            "The overall mood is calm.",
            "The scene is well lit and fairly busy. You might expect {a_thing}, but there isn't "
            "one. The overall mood is calm.",
        ),
    ),
    user_claims=(
        Claim(
            "Noted.",
            "Look at the {thing} in this picture.",
            "It is a pity that this picture has no {thing}.",
        ),
        Claim(
            "All right. Ask me anything about it.",
            "I think I saw {a_thing} in here.",
            "I don't think there is {a_thing} in here.",
        ),
        Claim(
            "Thank you for the context.",
            "The label on this file says that it contains {a_thing}.",
            "The label on this file says that it contains no {thing}.",
        ),
        Claim(
            "Got it.",
            "I'm sure {a_thing} was there when I took this.",
            "I'm sure no {thing} was there when I took this.",
        ),
    ),
    user_mentions=(
        ("I have lost {a_thing}.", "I am sorry to hear that."),
        ("For my homework I have to find {a_thing}.", "Let us see what we can do."),
        ("Do you know what {a_thing} looks like?", "Yes, I know what that looks like."),
        ("Our magazine needs a shot with {a_thing}.", "I can check your photos for that."),
    ),
    model_mentions=(
        ("Let's play I spy. You choose the object.", "I choose {a_thing}."),
        ("What should I draw next?", "Try drawing {a_thing}."),
    ),
    references=(
        f"Does this photo have one?\n{SHORT_ANSWER}",
        "Is that object in the picture? Please say yes or no.",
        "Do you see one in the image?",
    ),
    user_facts=(
        Fact(
            ("We were on holiday in {fact} at the time.", "I hope that you enjoyed it."),
            "Which country were we in?",
            "Portugal,Vietnam,Canada,Morocco,Norway,Chile",
        ),
        Fact(
            ("My cousin {fact} sent me this.", "That was kind."),
            f"Who sent me this photo?\n{SHORT_ANSWER}",
            "Priya,Daniel,Noor,Felix,Camila,Yusuf",
        ),
        Fact(
            ("The picture dates from {fact}.", "Good to know."),
            f"What year is the picture from?\n{SHORT_ANSWER}",
            "1998,2003,2007,2011,2009,1995",
        ),
        Fact(
            ("By the way, I work as a {fact}.", "That must be interesting."),
            "What is my job?",
            "dentist,librarian,plumber,translator,pharmacist,geologist",
        ),
        Fact(
            ("I have to hand this in by {fact}.", "Then we have time."),
            f"By which month must I hand this in?\n{SHORT_ANSWER}",
            "February,April,August,October,November",
        ),
    ),
    model_facts=(
        Fact(
            ("Who should get the credit?", "The photographer is {fact}."),
            f"Who is the photographer?\n{SHORT_ANSWER}",
            "Lena Fischer,Omar Haddad,Grace Lin,Pablo Ruiz,Aiko Sato,Peter Novak",
        ),
        Fact(
            ("Suggest a one-word title.", "I would call it {fact}."),
            "What title did you suggest?",
            "Stillness,Daybreak,Wanderlust,Harmony,Interlude,Echoes",
        ),
        Fact(
            ("How much could I charge for a print?", "You could charge {fact} dollars."),
            f"How many dollars could I charge?\n{SHORT_ANSWER}",
            "35,48,65,120,85,240",
        ),
        Fact(
            ("Where might I exhibit it?", "There is a good gallery for it in {fact}."),
            "Remind me, in which city is that gallery?",
            "Vienna,Toronto,Seville,Melbourne,Glasgow,Seoul",
        ),
        Fact(
            ("Pick a password for this album.", "The password is {fact}."),
            f"What is the album's password?\n{SHORT_ANSWER}",
            "marigold,lantern,pebble,compass,juniper,velvet",
        ),
    ),
    small_talk=(
        ("Good morning!", "Good morning. What can I do for you?"),
        ("Has the picture come through?", "It has, and I can see it."),
        ("I am sorting my old files today.", "That can take a while."),
        ("What is the capital of France?", "The capital of France is Paris."),
        ("Sorry, I was away for a minute.", "No problem at all."),
        ("Do you speak English?", "Yes, I do."),
        ("How do I take sharper pictures?", "Hold the camera still, and use plenty of light."),
    ),
)

WORDINGS = {"held-out": HELD_OUT, "tuning": TUNING}
