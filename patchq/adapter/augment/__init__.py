"""`patch_transform`: TorchIO transforms on a patch, with the leading spatial ones fused into one pass."""
