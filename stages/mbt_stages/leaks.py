"""Finds where a teacher's trace gives away that it was shown the answer or a draft. A student would learn to say so."""

import re

from mbt_stages.files import Row

_LEAKS = re.compile(
    r"""\b(?:
        (?:given|provided|supplied|known|gold|reference|ground[- ]truth)\ (?:correct\ )?(?:answer|solution)
      | (?:match(?:es|ing)?|with)\ the\ (?:expected|target)\ answer(?!\ (?:type|format))
      | answer\ (?:given|provided)(?=\ is\b|[.,;])
      | answer\ (?:is\ |was\ )?(?:already\ )?(?:given|provided)\ (?:to\ us|above|in\ the\ prompt|by\ the\ user)
      | answer\ (?:that\ )?we\ were\ (?:given|told)
      | (?:were|are|been)\ (?:told|given)\ (?:that\ )?the\ (?:correct\ )?answer
      | (?:prompt|user)\ (?:says|said|states|stated|tells\ us)\ (?:that\ )?the\ (?:correct\ )?answer
      | worked\ solution | (?:original|student['\u2019]s)\ (?:reasoning|trace) | the\ previous\ (?:reasoning|trace)
      | (?:original|initial|given|provided|student['\u2019]s)\ draft
      | (?:the\ )?draft(?:['\u2019]s)?\ (?:reasoning|answer|says|said|claim(?:s|ed)|conclude[sd]|assume[sd])
      | (?P<bare>the\ draft)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_AROUND = 40


def find_leak(trace: str, question: Row) -> str | None:
    """The first suspect phrase, with the words around it. One that the question or its passages use is innocent."""
    for match in _LEAKS.finditer(trace):
        source = " ".join([question["question"], *(f"{p['title']} {p['text']}" for p in question["passages"])])
        # Many questions are about a sports draft, whose passages need not say "the draft".
        if ("draft" if match["bare"] else match[0].lower()) not in source.lower():
            return " ".join(trace[max(match.start() - _AROUND, 0) : match.end() + _AROUND].split())
    return None
