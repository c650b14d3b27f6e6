"""Everything about transforms: where each step runs, and the code that runs it."""
