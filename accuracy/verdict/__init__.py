"""A result's errors held against its budget, and the records that say how it fared."""
