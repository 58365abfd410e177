"""Whether the token limit cut an answer off."""

import re

from volcano_ray.core.trace import Trace, initial_in, loop_in

_SENTENCE_END = re.compile(r"""[.!?\u3002]["'\u201d\u2019)\]*]*$""")


def was_cut(text: str, trace: Trace | None) -> bool:
    """Whether the token limit cut `text` off.

    `text` is any of the trace's answers. Where the trace cannot tell, the text's ending does.
    """
    if trace and "truncated" in trace:
        if not (loop := loop_in(trace)) or text == initial_in(trace):
            return "answer" in trace["truncated"]
        # The trace counts the revisions that were cut, and does not say which.
        cut = trace["truncated"].count("revise")
        if cut in (0, len(loop["rounds"])):
            return cut > 0
    return not _SENTENCE_END.search(text.rstrip())
