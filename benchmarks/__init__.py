"""Speed and memory beside the peers. docs/performance.md gives the method."""
