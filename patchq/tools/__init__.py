"""What users run beside training: preflight, cache filling, pictures."""
