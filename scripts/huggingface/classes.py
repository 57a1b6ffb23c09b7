"""Reads the class of each sample from the name of its folder."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

_IMAGENET_CLASSES = 1000


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))


def class_numbers(folders: Collection[str], config: Any) -> dict[str, int] | str:
    """Each folder's class, or why they are not classes."""
    labels = config.id2label
    if len(labels) == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", one) for one in folders):
        from timm.data import ImageNetInfo

        labels = dict(enumerate(ImageNetInfo().label_names()))
    whole, synonyms = defaultdict(set), defaultdict(set)
    for number, label in labels.items():
        whole[_plain(label)].add(number)
        for synonym in label.split(","):
            synonyms[_plain(synonym)].add(number)
    known = {str(number): {number} for number in labels} | synonyms | whole
    for folder in sorted(folders):
        if (count := len(known.get(_plain(folder), ()))) != 1:
            return (
                f"No accuracy was measured: the folder {folder!r} names {count or 'none'} of the "
                f"model's classes. Name it by a label, such as {labels[0]!r}, or by a number."
            )
    return {folder: min(known[_plain(folder)]) for folder in folders}
