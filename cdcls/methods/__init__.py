"""Source-training methods, one to a file with its settings.

`cdcls status` reads those settings and must not wait for PyTorch, so a shipped method imports it only where it runs.
"""
