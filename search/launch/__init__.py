"""One launch of a study: what was asked for, the checks, the record, the run."""
