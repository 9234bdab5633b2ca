"""TransformerEngine's `assert_allclose`."""

from accuracy.logs.dialects.base import Dialect, Role, phrase

DIALECT = Dialect(
    "transformer_engine",
    (
        phrase(
            Role.OPENS,
            " no",
            r"Outputs not (?:close enough(?! in tensor at idx=\{)|[a-z\x20]{0,12}\.\.\.)",
        ),
        phrase(
            Role.STATES,
            "diff",
            r"(?:Maximum difference at location|Location of the maximum difference:) "
            r"[\[(]?{abs_index:index}[\])]?\s?with [^()]{1,60}? vs [^()]{1,60}? \(diff {max_abs}\)",
        ),
    ),
)
