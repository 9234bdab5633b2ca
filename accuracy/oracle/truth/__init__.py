"""`Precise`, from the cheapest arithmetic that settles each element."""
