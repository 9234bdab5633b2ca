"""Every operator's samples on every backend."""
