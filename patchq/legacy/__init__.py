"""Code that serves only the pickles and the cache entries of earlier releases."""
