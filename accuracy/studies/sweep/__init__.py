"""An elementwise function at every value of a format."""
