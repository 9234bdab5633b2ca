"""From a function and its inputs to a `Program`."""
