"""The parts that a study's design is made of: requests for trials, controls, keys, and counts of work."""
