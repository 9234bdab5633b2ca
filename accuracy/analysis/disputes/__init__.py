"""Two tensors that a script compared: the programs behind them, and which of them is at fault."""
