"""Numbers with proved bounds: float64 intervals, Arb balls, and the primitives over them."""
