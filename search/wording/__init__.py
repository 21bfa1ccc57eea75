"""Results in words: short labels, and the sentences of a study's answer."""
