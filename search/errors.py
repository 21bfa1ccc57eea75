"""The error of a study that gave up."""


class StudyFailed(RuntimeError):
    """The study could not go on. Its folder holds what was finished, and running it again resumes."""
