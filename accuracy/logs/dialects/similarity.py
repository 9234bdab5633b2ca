"""Assertions on an SQNR or a cosine, as in torchao and FlashInfer. Each test words its own."""

import functools
import math
import re

from accuracy.logs.dialects.base import NUMBER, Dialect, Fields, Role, phrase

_FIGURE = rf"(?:tensor\(\[?|np\.float\d\d\()?({NUMBER})"
_LIMIT = re.compile(
    r"(?:[<>]=?|below|above|at least|(?:less|greater) than(?: or equal to)?|threshold)"
    rf"(?: the)?(?: threshold)?(?: of|:|=)? ?{_FIGURE}"
)
_COMPARED = re.compile(rf"(?:assert |Error: ){_FIGURE}(?:[^()]{{0,100}}\))? (?:>|not greater)")
_GOT = re.compile(rf"\bgot:? {_FIGURE}", re.IGNORECASE)


def _finish(field: str, named: re.Pattern[str], found: Fields) -> Fields | None:
    words = found.get("words", "")
    figure = named.search(words) or _COMPARED.search(words) or _GOT.search(words)
    if figure is None:
        return {} if words.endswith("...") else None  # pytest's short summary cuts it off
    value = math.nan if math.isnan(value := float(figure[1])) else value
    if field == "cosine" and abs(value) > 1.01:
        return None
    limit = _LIMIT.search(words)
    return {field: value} | ({"limit": float(limit[1])} if limit else {})


def _dialect(name: str, field: str, word: str) -> Dialect:
    fillers = r"(?:[ :=(]{1,3}|of|is|was|too low|failed|mismatch|\(dB\)){1,8}"
    named = re.compile(rf"(?:{word})\w{{0,30}}+{fillers}{_FIGURE}", re.IGNORECASE)
    words = rf"(?P<words>AssertionError:.{{1,300}}?(?i:{word}).{{0,300}})"
    return Dialect(
        name,
        (phrase(Role.OPENS, "rror", words),),
        functools.partial(_finish, field, named),
        source=re.compile(rf"assert.{{0,200}}(?:{word})", re.IGNORECASE),
    )


SQNR = _dialect("sqnr", "sqnr_db", r"(?<![a-z])sq?nr(?![a-z])|compute_error")
COSINE = _dialect("cosine", "cosine", r"cos(?:ine)?[\x20_-]?sim(?:ilarity)?|\bcosine\b")
