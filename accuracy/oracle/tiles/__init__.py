"""Cutting a large program into small ones, each of which gives a part of its outputs."""
