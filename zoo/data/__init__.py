"""From files to batches: sources, tokenizers, the token cache, the held-out part, and shuffling."""
