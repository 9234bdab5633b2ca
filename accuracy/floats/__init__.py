"""Number formats as data, with correct rounding, quantizing, ULP and grids of values."""

from accuracy.floats.blocks import BLOCK_FORMATS, BlockFormat
from accuracy.floats.formats import ELEMENT_FORMATS, FORMATS, INT4, INT8, TF32, Format, Specials
from accuracy.floats.grid import all_values, from_ordinal, to_ordinal, values
from accuracy.floats.names import dtype_name, element_format, format_of, parse_dtype
from accuracy.floats.operator import round
from accuracy.floats.packing import unpack
from accuracy.floats.quantizing import Quantized, quantize
from accuracy.floats.ranking import rank
from accuracy.floats.rounding import Mode, finite_range, round_to, round_to_format, ulp

__all__ = [
    "BLOCK_FORMATS",
    "ELEMENT_FORMATS",
    "FORMATS",
    "INT4",
    "INT8",
    "TF32",
    "BlockFormat",
    "Format",
    "Mode",
    "Quantized",
    "Specials",
    "all_values",
    "dtype_name",
    "element_format",
    "finite_range",
    "format_of",
    "from_ordinal",
    "parse_dtype",
    "quantize",
    "rank",
    "round",
    "round_to",
    "round_to_format",
    "to_ordinal",
    "ulp",
    "unpack",
    "values",
]
