"""What an engine has done since it was loaded."""

from dataclasses import dataclass


@dataclass
class Counters:
    """Written by the engine's thread alone."""

    requests: int = 0
    repeated_requests: int = 0  # answered by an identical request, running or recent
    steps: int = 0
    vision_passes: int = 0  # tiles through the vision tower
    image_tokens: int = 0  # image positions through the decoder
    computed_tokens: int = 0  # all positions through the decoder
    cached_tokens: int = 0  # prompt positions found in the prefix tree
    attended_keys: int = 0  # keys that one layer reads; a shared prefix counts once
    generated_tokens: int = 0
    drafted_tokens: int = 0  # guessed from the prompt, and verified
    accepted_drafts: int = 0
    preemptions: int = 0
