"""What a person does on the chat page."""

DRAGGED_FILE = """bytes => {
  const dragged = new DataTransfer();
  dragged.items.add(new File([new Uint8Array(bytes)], "b.png", { type: "image/png" }));
  return dragged;
}"""


def choose(page, content):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": content}
    page.get_by_label("Choose a photo").set_input_files(file)


def drop(page, content):
    dragged = page.evaluate_handle(DRAGGED_FILE, list(content))
    page.dispatch_event("h1", "drop", {"dataTransfer": dragged})


def set_up(page, modes, max_tokens):
    for name in ("More modes", "Length and sampling"):
        page.get_by_text(name).click()
    for label in page.locator(".mode > label").all():
        label.locator("input").set_checked(label.inner_text().strip() in modes)
    page.get_by_label("max_tokens").fill(str(max_tokens))


def ask(page, question):
    page.get_by_label("Question").fill(question)
    page.keyboard.press("Enter")
