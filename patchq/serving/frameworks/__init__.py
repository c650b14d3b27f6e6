"""Do for a queue what Lightning, Fabric and Accelerate do for TorchIO's. None of them is imported."""
