"""A function on extreme values and other memory layouts."""
