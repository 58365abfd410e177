"""Finds the objects that a text claims, asks the model about each, and corrects the text."""

from volcano_ray.methods.claims.checking import (
    CHECK_MIN_SUPPORT,
    VERIFY_MIN_SUPPORT,
    Checked,
    check_text,
    verify_text,
)

__all__ = [
    "CHECK_MIN_SUPPORT",
    "VERIFY_MIN_SUPPORT",
    "Checked",
    "check_text",
    "verify_text",
]
