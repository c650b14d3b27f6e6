"""Fast forms of TorchIO's transforms. They run one by one on a volume. On a patch, the first spatial ones are fused."""
