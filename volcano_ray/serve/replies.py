"""An answer, and its tokens on the way, as the parts of OpenAI's replies."""

from collections.abc import Callable, Sequence
from typing import Any

from volcano_ray.core.chat import Answer, Token, before_stop
from volcano_ray.core.method import Mode
from volcano_ray.core.spelling import spelling
from volcano_ray.core.trace import by_kind, loop_in

Part = dict[str, Any]  # of a chunk or a completion: all but its id, time and model
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class Replies:
    """Of one choice."""

    def __init__(
        self, index: int, mode: Mode, stops: Sequence[str], text_of: Callable[[int], str] | None
    ) -> None:
        """`text_of` a token is given where log-probabilities are wanted."""
        self._withholds, self._weighs = not mode.streams, "alpha" in mode.trace_keys
        self._index, self._stops, self._text_of = index, stops, text_of
        self._heard = self._sent = ""
        self._tokens: list[Token] = []
        self._tokens_sent = 0
        self._stage, self._round = "answer", 0

    def whole(self, answer: Answer) -> dict[str, Any]:
        assert answer.completion
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        tokens = self._unsent(answer.text, answer.completion.tokens, is_whole=True)
        return self._choice(tokens, answer.completion.finish, message=message)["choices"][0]

    def on_the_way(self, stage: str, tokens: Sequence[Token]) -> list[Part]:
        """The chunks for a stage's new tokens.

        Unless the mode streams, tokens are progress alone: its answer is not yet known.
        """
        parts = []
        if stage == "critique" and self._stage != stage:
            parts += [self._decision("accepted")] if self._round else []
            self._round += 1
        self._stage = stage
        if self._withholds:
            part = self._choice((), delta={})
        else:
            self._heard += "".join(token.text for token in tokens)
            self._tokens += tokens
            delta = {"content": self._release(self._settled())}
            part = self._choice(self._unsent(self._sent, self._tokens, is_whole=False), delta=delta)
        if self._withholds or self._weighs:
            progress = {"stage": stage, "round": self._round, "tokens": [t.text for t in tokens]}
            if self._weighs and stage == "answer":
                progress["alpha"] = [round(token.note or 0.0, 4) for token in tokens]
            part["progress"] = progress
        return [*parts, part]

    def ending(self, answer: Answer) -> list[Part]:
        assert answer.completion
        loop = loop_in(answer.trace)
        parts = [self._decision(each["decision"]) for each in loop["rounds"][-1:]] if loop else []
        rest = self._release(answer.text)
        tokens = self._unsent(answer.text, answer.completion.tokens, is_whole=True)
        if rest or tokens or self._withholds:
            parts.append(self._choice(tokens, delta={"content": rest}))
        # The page draws the keys whose shapes are known, and shows the others as JSON.
        traced = {"trace": answer.trace, "own_keys": list(by_kind(answer.trace)[1])}
        return [*parts, self._choice((), answer.completion.finish, delta={}) | traced]

    def _unsent(self, text: str, tokens: Sequence[Token], *, is_whole: bool) -> list[Token]:
        """The tokens of `text` whose log-probabilities are still to be sent."""
        if not self._text_of:
            return []
        unsent = list(spelling(text, tokens, is_whole=is_whole))[self._tokens_sent :]
        self._tokens_sent += len(unsent)
        return unsent

    def _settled(self) -> str:
        """The text so far, less what may yet turn out to be a stop or a trailing space."""
        text = before_stop(self._heard.lstrip(), self._stops)
        starts = (s[:size] for s in self._stops for size in range(1, len(s)))
        held = max((len(start) for start in starts if text.endswith(start)), default=0)
        return text[: len(text) - held].rstrip()

    def _release(self, text: str) -> str:
        new, self._sent = text[len(self._sent) :], max(text, self._sent, key=len)
        return new

    def _decision(self, decision: str) -> Part:
        progress = {"stage": "decide", "round": self._round, "decision": decision}
        return self._choice((), delta={}) | {"progress": progress}

    def _choice(self, tokens: Sequence[Token], finish: str | None = None, **content: Any) -> Part:
        logprobs = None
        if self._text_of and tokens:
            entries = [
                _entry(token.text, token.logprob or 0.0)
                | {"top_logprobs": [_entry(self._text_of(id), p) for id, p in token.alternatives]}
                for token in tokens
            ]
            logprobs = {"content": entries, "refusal": None}
        choice = {"index": self._index, **content, "logprobs": logprobs, "finish_reason": finish}
        return {"choices": [choice]}


def _entry(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(text.encode())}


def usage_of(answers: Sequence[Answer]) -> dict[str, Any]:
    """The choices share their prompt, so it counts once."""
    prompt = max(answer.trace["usage"]["prompt_tokens"] for answer in answers)
    new = sum(answer.trace["usage"]["new_tokens"] for answer in answers)
    shown = sum(answer.completion.new_tokens for answer in answers if answer.completion)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "completion_tokens_details": {"reasoning_tokens": new - shown},
    }
