"""Fast forms of TorchIO's transforms: step by step on a volume, and with the leading spatial ones fused on a patch."""
