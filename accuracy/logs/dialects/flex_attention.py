"""PyTorch's tests of flex attention: mean errors against float64, the compiled kernel's first."""

from accuracy.logs.dialects.base import Dialect, Role, phrase

DIALECT = Dialect(
    "flex_attention",
    (
        phrase(
            Role.OPENS,
            "rror",
            r"Compiled error {ref_distance} is greater than ref error {torch_distance}(?: by)?",
        ),
    ),
)
