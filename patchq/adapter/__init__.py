"""All that knows how TorchIO's objects are put together. No other package imports TorchIO."""
