"""A queue's arguments: their checks, what follows from them, and the memory budget."""
