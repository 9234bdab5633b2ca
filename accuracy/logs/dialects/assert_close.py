"""`torch.testing.assert_close` and `assertEqual`, for tensors and scalars."""

import re

from accuracy.logs.dialects.base import Dialect, Fields, Role, phrase

MISMATCHED = phrase(
    Role.STATES,
    "match",
    r"Mismatched elements: {mismatched:int} / {total:int}(?: \([\d.e+-]{1,12}%\))?",
)

# What `assert_close` says of arguments that it cannot compare by value, or a `msg` about them.
_OF_FORM = re.compile(
    r"length of the|keys of the|Object comparison|(?:None|Booleans) mismatch|values for attr"
    r"|(?i:\b(?:shape|dtype|device|size)s? (?:mismatch|differ|do(?:es)? not))"
    r"|^assert |Error: assert "
)


def _unless_of_form(found: Fields) -> Fields | None:
    return None if "form" in found or _OF_FORM.search(found.get("words", "")) else found


def _finish_old(found: Fields) -> Fields | None:
    if "others" in found:
        found = found | {"mismatched": int(found["others"]) + 1}
    return _unless_of_form(found)


CURRENT = Dialect(
    "assert_close",
    (
        # pytest's short summary cuts the sentence off.
        phrase(
            Role.OPENS,
            " no",
            r"(?:[Tt]ensor-likes|Scalars|Tensors|Sparse \w{3} values) are "
            r"no(?:t '?(?P<evidence>close|equal)\b|[\w\x20]{0,7}\.\.\.)",
        ),
        phrase(Role.OPENS, "rror", r"(?<=Error:\x20)Tensor-l[ikesarn\x20]{0,10}\.\.\."),
        # No failure, but it tells what a wrapping message such as the tracer's is about.
        phrase(
            Role.OPENS,
            "match",
            r"(?P<form>values for attribute '\w{1,20}' do not|tensor a \(\d{1,18}\) must) match",
        ),
        MISMATCHED,
        phrase(Role.ADDS, "but got", r"Expected {expected} but got"),
        phrase(
            Role.STATES,
            "diff",
            r"Greatest absolute difference: {max_abs}"
            r"(?: at (?:index )?\(?{abs_index:index}\)?)?(?:\s?\(up to {atol} allowed)?",
        ),
        phrase(
            Role.STATES,
            "diff",
            r"Greatest relative difference: {max_rel}"
            r"(?: at (?:index )?\(?{rel_index:index}\)?)?(?:\s?\(up to {rtol} allowed)?",
        ),
        phrase(Role.STATES, "diff", r"Absolute difference: {max_abs} \(up to {atol} allowed"),
        phrase(Role.ADDS, "diff", r"Absolute difference: {max_abs}(?! \(up to)"),
        phrase(Role.ADDS, "diff", r"Relative difference: {max_rel}(?: \(up to {rtol} allowed)?"),
    ),
    _unless_of_form,
    source=re.compile(r"\bassert_close\(|raise error_metas\[0\]\.to_error\(msg"),
)

# The wordings before PyTorch 1.11.
OLD = Dialect(
    "assert_close",
    (
        phrase(
            Role.OPENS,
            "fail",
            r"(?:Tensors|Scalars) failed to compare as equal!(?P<form>\s?Attempted)?",
        ),
        phrase(
            Role.STATES,
            "tol",
            r"With rtol={rtol} and atol={atol}, found {mismatched:int} element\(s\) "
            r"\(out of {total:int}\)",
        ),
        phrase(
            Role.STATES,
            "diff",
            r"Found {mismatched:int} different element\(s\) \(out of {total:int}\)",
        ),
        phrase(Role.ADDS, "diff", r"greatest difference (?:was|of) {max_abs}(?: \()?"),
        phrase(
            Role.STATES,
            "diff",
            r"gives a difference of {max_abs}, but the allowed difference "
            r"with rtol={rtol} and atol={atol}(?: is only)?",
        ),
        phrase(
            Role.OPENS,
            "tol",
            r"Not within tolerance rtol={rtol} atol={atol} at input"
            r"(?:\[[\d,\x20]{0,200}\] \([^()]{1,100}\) and {others:int} other)?",
        ),
        # The colon before assertEqual's empty message tells it from any other bound on a tensor.
        phrase(
            Role.OPENS,
            " no",
            r"(?<=Error:\x20)tensor\({max_abs}(?:, device='[\w:]{1,20}')?"
            r"(?:, dtype=torch\.(?P<dtype>\w{1,30}))?(?:, grad_fn=<\w{1,60}>)?\) "
            r"not less than or equal to {atol} :",
        ),
    ),
    _finish_old,
)
